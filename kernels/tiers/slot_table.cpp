#include "tiers/slot_table.h"

namespace strata::tiers {
namespace {

// A copy costs many times what a miss does, so a newcomer must clearly outrank the expert that it replaces.
constexpr float kLead = 1.25f, kLeastLead = 0.5f;

}  // namespace

SlotTable::SlotTable(int experts, int slots)
    : ranking_(experts), slots_(experts, kAbsent), owners_(slots, kAbsent), arrived_(new std::atomic<bool>[slots]()) {}

Swap SlotTable::start(int slot, int expert) {
    if (owners_[slot] >= 0) slots_[owners_[slot]] = kAbsent;
    owners_[slot] = expert;
    slots_[expert] = kArriving;
    arrived_[slot].store(false, std::memory_order_relaxed);
    under_way_.push_back(slot);
    return {slot, expert};
}

void SlotTable::list_arrivals() {
    const auto listed = [this](int slot) {
        if (!arrived_[slot].load(std::memory_order_acquire)) return false;
        slots_[owners_[slot]] = slot;
        return true;
    };
    under_way_.erase(std::remove_if(under_way_.begin(), under_way_.end(), listed), under_way_.end());
}

std::vector<Swap> SlotTable::fill(const std::vector<float>& profile) {
    const std::vector<int> order = ranking_.seed(profile);
    std::vector<Swap> swaps;
    for (int slot = 0; slot < int(owners_.size()); ++slot) swaps.push_back(start(slot, order[slot]));
    return swaps;
}

std::vector<Swap> SlotTable::begin(const std::vector<int>& routes, int tokens, int most_under_way) {
    list_arrivals();
    ranking_.age(tokens);
    std::vector<int> misses;
    for (int expert = 0; expert < int(routes.size()); ++expert) {
        if (!routes[expert]) continue;
        ranking_.use(expert, float(routes[expert]), tokens);
        if (slots_[expert] == kAbsent) misses.push_back(expert);
    }
    std::sort(misses.begin(), misses.end(),
              [this](int left, int right) { return ranking_.score(left) > ranking_.score(right); });
    std::vector<Swap> swaps;
    for (size_t next = 0; next < misses.size() && int(under_way_.size()) < most_under_way; ++next) {
        int victim = -1;
        for (const int owner : owners_) {
            if (slots_[owner] < 0 || routes[owner]) continue;
            if (victim < 0 || ranking_.score(owner) < ranking_.score(victim)) victim = owner;
        }
        if (victim < 0 || ranking_.score(misses[next]) < kLead * ranking_.score(victim) + kLeastLead) break;
        swaps.push_back(start(slots_[victim], misses[next]));
    }
    return swaps;
}

}  // namespace strata::tiers
