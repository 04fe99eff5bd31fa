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
    owners_.resize(slots_.size());
    std::iota(owners_.begin(), owners_.end(), 0);
    std::stable_sort(owners_.begin(), owners_.end(),
                     [this](int one, int other) { return ranking_.score(one) > ranking_.score(other); });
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

int SlotTable::victim(const std::vector<int>& routes) const {
    int found = -1;
    for (int slot = 0; slot < int(owners_.size()); ++slot) {
        if (!is_steady(slot) || (owners_[slot] >= 0 && routes[owners_[slot]])) continue;
        if (found < 0 || worth(slot) < worth(found)) found = slot;
    }
    return found;
}

Move SlotTable::replace(int slot, int expert, int listing) {
    if (owners_[slot] >= 0) slots_[owners_[slot]] = kAbsent;
    owners_[slot] = expert;
    slots_[expert] = listing;
    return {expert, slot};
}

SlotTable::Orders SlotTable::plan(const std::vector<int>& routes, int tokens, const Limits& limits) {
    list_arrivals();
    note(routes, tokens);
    std::vector<int> misses;
    for (int expert = 0; expert < int(routes.size()); ++expert) {
        if (routes[expert] && slots_[expert] == kAbsent) misses.push_back(expert);
    }
    std::sort(misses.begin(), misses.end(),
              [this](int one, int other) { return ranking_.score(one) > ranking_.score(other); });
    fetches_owed_ = std::fmod(fetches_owed_, 1.0f) + limits.fetch_share * float(misses.size());
    const size_t fetches = std::min(int(fetches_owed_), limits.fetches);
    const int swaps = std::min(limits.swaps, int(owners_.size()) - limits.used);  // `used` slots are never mid-swap
    Orders orders;
    for (const int expert : misses) {
        const bool fetches_it = orders.fetches.size() < fetches;
        const int slot = fetches_it || int(under_way_.size()) < swaps ? victim(routes) : -1;
        if (slot < 0) break;
        if (fetches_it) {
            orders.fetches.push_back(replace(slot, expert, slot));
            continue;
        }
        if (ranking_.score(expert) < kLead * worth(slot) + kLeastLead) break;
        endings_[slot].store(kUnderWay, std::memory_order_relaxed);
        under_way_.push_back(slot);
        orders.swaps.push_back(replace(slot, expert, kArriving));
    }
    return orders;
}

void SlotTable::fill_gaps(int32_t* slots, int used, int tokens) const {
    for (int32_t* const end = slots + used * tokens; slots != end; slots += used) {
        int next = 0;
        for (int route = 0; route < used; ++route) {
            if (slots[route] >= 0) continue;
            while (!is_steady(next) || std::find(slots, slots + used, next) != slots + used) ++next;
            slots[route] = ~next++;
        }
    }
}

}  // namespace strata::gpu
