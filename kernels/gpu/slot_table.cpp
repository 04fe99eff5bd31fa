#include "gpu/slot_table.h"

namespace strata::gpu {
namespace {

// A copy costs many times what a miss does, so a newcomer must clearly outrank the expert that it replaces.
constexpr float kLead = 1.25f, kLeastLead = 0.5f;

}  // namespace

SlotTable::SlotTable(const std::vector<float>& profile)
    : ranking_(int(profile.size())),
      slots_(profile.size(), kAbsent),
      endings_(new std::atomic<Ending>[profile.size()]()) {
    ranking_.seed(profile);
}

void SlotTable::clear() {
    std::fill(slots_.begin(), slots_.end(), kAbsent);
    owners_.clear();
    under_way_.clear();
}

std::vector<Move> SlotTable::fill(int slots) {
    owners_ = absent();
    owners_.resize(slots);
    std::sort(owners_.begin(), owners_.end());  // neighbours are then copied together
    std::vector<Move> moves;
    for (int slot = 0; slot < slots; ++slot) {
        slots_[owners_[slot]] = slot;
        moves.push_back({owners_[slot], slot});
    }
    return moves;
}

void SlotTable::list_arrivals() {
    const auto has_ended = [this](int slot) {
        const Ending ending = endings_[slot].load(std::memory_order_acquire);
        if (ending == kUnderWay) return false;
        slots_[owners_[slot]] = ending == kWhole ? slot : kAbsent;
        if (ending == kFailed) owners_[slot] = kAbsent;
        return true;
    };
    under_way_.erase(std::remove_if(under_way_.begin(), under_way_.end(), has_ended), under_way_.end());
}

void SlotTable::note(const std::vector<int>& routes, int tokens) {
    ranking_.age(tokens);
    for (int expert = 0; expert < int(routes.size()); ++expert) {
        if (routes[expert]) ranking_.use(expert, float(routes[expert]), tokens);
    }
}

std::vector<int> SlotTable::absent() const { return misses(std::vector<int>(slots_.size(), 1)); }

std::vector<int> SlotTable::misses(const std::vector<int>& routes) const {
    std::vector<int> experts;
    for (int expert = 0; expert < int(routes.size()); ++expert) {
        if (routes[expert] && slots_[expert] < 0) experts.push_back(expert);
    }
    return ranking_.sorted(std::move(experts));
}

bool SlotTable::is_spare(int slot, const std::vector<int>& routes) const {
    return is_steady(slot) && (owners_[slot] < 0 || !routes[owners_[slot]]);
}

int SlotTable::spare_slots(const std::vector<int>& routes) const {
    int count = 0;
    for (int slot = 0; slot < int(owners_.size()); ++slot) count += is_spare(slot, routes);
    return count;
}

int SlotTable::victim(const std::vector<int>& routes) const {
    int found = -1;
    for (int slot = 0; slot < int(owners_.size()); ++slot) {
        if (is_spare(slot, routes) && (found < 0 || worth(slot) < worth(found))) found = slot;
    }
    return found;
}

Move SlotTable::replace(int slot, int expert, int listing) {
    if (owners_[slot] >= 0) slots_[owners_[slot]] = kAbsent;
    owners_[slot] = expert;
    slots_[expert] = listing;
    return {expert, slot};
}

// -1 if there is none.
int SlotTable::slot_earned_by(int expert, const std::vector<int>& routes) const {
    const int slot = victim(routes);
    return slot >= 0 && ranking_.score(expert) >= kLead * worth(slot) + kLeastLead ? slot : -1;
}

std::vector<Move> SlotTable::fetch(const std::vector<int>& experts, const std::vector<int>& routes) {
    std::vector<Move> moves;
    for (const int expert : experts) {
        const int slot = victim(routes);
        moves.push_back(replace(slot, expert, slot));
    }
    return moves;
}

std::vector<Move> SlotTable::swap_in(const std::vector<int>& experts, const std::vector<int>& routes, int most) {
    std::vector<Move> moves;
    for (const int expert : ranking_.sorted(experts)) {
        if (slots_[expert] != kAbsent) continue;
        const int slot = int(under_way_.size()) < most ? slot_earned_by(expert, routes) : -1;
        if (slot < 0) break;
        endings_[slot].store(kUnderWay, std::memory_order_relaxed);
        under_way_.push_back(slot);
        moves.push_back(replace(slot, expert, kArriving));
    }
    return moves;
}

std::vector<Move> SlotTable::adopt(const std::vector<int>& experts) {
    const std::vector<int> no_routes(slots_.size());
    std::vector<Move> moves;
    for (const int expert : ranking_.sorted(experts)) {
        const int slot = slot_earned_by(expert, no_routes);
        if (slot < 0) break;
        moves.push_back(replace(slot, expert, slot));
    }
    return moves;
}

}  // namespace strata::gpu
