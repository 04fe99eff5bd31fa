// Which of a layer's experts are in the GPU's slots, and which should replace which.
//
// A batch is planned while the GPU waits at this layer, so no earlier batch is still reading a slot. A slot's old
// expert is withdrawn before the copy is asked for, a slot that the batch uses is never replaced, and a swapped-in
// expert is listed only once its copy has ended.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "tiers/ranking.h"

namespace strata::gpu {

// An expert, and the slot or the place in a stack that it goes to.
struct Move {
    int expert, to;
};

// Replaces each -1 among the routes' places by the complement of a stand-in: a place that `is_usable` accepts, and that
// the token has no other route to, as ggml's batched products require.
template <class Test>
void fill_gaps(int32_t* places, int used, int tokens, Test is_usable) {
    for (int32_t* const end = places + used * tokens; places != end; places += used) {
        int next = 0;
        for (int route = 0; route < used; ++route) {
            if (places[route] >= 0) continue;
            while (!is_usable(next) || std::find(places, places + used, next) != places + used) ++next;
            places[route] = ~next++;
        }
    }
}

// All but `end_swap` is for the thread that runs batches. `routes` always has a count for each expert.
class SlotTable {
public:
    explicit SlotTable(const std::vector<float>& profile);

    int slot_of(int expert) const { return slots_[expert] >= 0 ? slots_[expert] : -1; }
    bool is_arriving(int expert) const { return slots_[expert] == kArriving; }

    // Whether nothing is writing to a slot.
    bool is_steady(int slot) const { return owners_[slot] < 0 || slots_[owners_[slot]] >= 0; }

    // Forgets what the slots hold, but not the ranking. No swap may be under way.
    void clear();

    // After `clear`: lists the best-ranked experts, and returns the copies that make that true.
    std::vector<Move> fill(int slots);

    void note(const std::vector<int>& routes, int tokens);

    // The experts that have no slot to read yet, best-ranked first: all, or those that have routes.
    std::vector<int> absent() const;
    std::vector<int> misses(const std::vector<int>& routes) const;

    // How many experts could be fetched.
    int spare_slots(const std::vector<int>& routes) const;

    // The GPU reads these before it computes, so they are listed at once.
    std::vector<Move> fetch(const std::vector<int>& experts, const std::vector<int>& routes);

    // Picks those that deserve a slot, to be copied in the background. At most `most` are under way at once.
    std::vector<Move> swap_in(const std::vector<int>& experts, const std::vector<int>& routes, int most);

    // The same for experts that are already in VRAM, in a batch that reads no slot any more. They are listed at once.
    std::vector<Move> adopt(const std::vector<int>& experts);

    void end_swap(int slot, bool whole) { endings_[slot].store(whole ? kWhole : kFailed, std::memory_order_release); }
    void list_arrivals();

private:
    static constexpr int kAbsent = -1, kArriving = -2;
    enum Ending { kUnderWay, kWhole, kFailed };

    float worth(int slot) const { return owners_[slot] < 0 ? -1 : ranking_.score(owners_[slot]); }
    bool is_spare(int slot, const std::vector<int>& routes) const;
    int victim(const std::vector<int>& routes) const;
    int slot_earned_by(int expert, const std::vector<int>& routes) const;
    Move replace(int slot, int expert, int listing);

    tiers::Ranking ranking_;
    std::vector<int> slots_;   // by expert
    std::vector<int> owners_;  // by slot
    std::vector<int> under_way_;
    std::unique_ptr<std::atomic<Ending>[]> endings_;
};

}  // namespace strata::gpu
