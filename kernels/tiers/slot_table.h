// Which experts of one layer are in a GPU's slots, and which should replace which.
//
// No slot is read while it is being replaced: its old expert is withdrawn before the copy is asked for, the new one
// is listed only once the copy has ended, and a slot that the current batch uses is never chosen.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "tiers/ranking.h"

namespace strata::tiers {

struct Swap {
    int slot;
    int expert;
};

// All but `arrive` is for the thread that runs batches.
class SlotTable {
public:
    SlotTable(int experts, int slots);

    int slot_of(int expert) const { return slots_[expert] >= 0 ? slots_[expert] : -1; }

    bool has(int expert) const { return slots_[expert] != kAbsent; }  // or is about to

    // The copies that fill every slot with the most used experts.
    std::vector<Swap> fill(const std::vector<float>& profile);

    // Lists the experts that have arrived, and takes note of a batch. Returns the copies to start.
    std::vector<Swap> begin(const std::vector<int>& routes, int tokens, int most_under_way);

    void arrive(int slot) { arrived_[slot].store(true, std::memory_order_release); }

private:
    static constexpr int kAbsent = -1, kArriving = -2;

    Swap start(int slot, int expert);
    void list_arrivals();

    Ranking ranking_;
    std::vector<int> slots_;   // by expert
    std::vector<int> owners_;  // by slot
    std::vector<int> under_way_;
    std::unique_ptr<std::atomic<bool>[]> arrived_;
};

}  // namespace strata::tiers
