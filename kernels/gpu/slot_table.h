// Which of a layer's experts are in the GPU's slots, and which should replace which.
//
// A batch is planned while the GPU waits at this layer, so no earlier batch is still reading a slot. A slot's old
// expert is withdrawn before the copy is asked for, a slot that the batch uses is never replaced, and a swapped-in
// expert is listed only once its copy has ended.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "gpu/kernels.h"
#include "tiers/ranking.h"

namespace strata::gpu {

// All but `end_swap` is for the thread that runs batches. A Move is from an expert to a slot.
class SlotTable {
public:
    struct Limits {
        float fetch_share;  // of the experts that are missed
        int fetches;
        int swaps;  // under way at once
        int used;   // experts per token
    };

    struct Orders {
        std::vector<Move> fetches;  // the GPU reads these before it computes, so they are listed at once
        std::vector<Move> swaps;    // these are the CPU's this time, and are copied in the background
    };

    explicit SlotTable(const std::vector<float>& profile);

    int slot_of(int expert) const { return slots_[expert] >= 0 ? slots_[expert] : -1; }

    // Forgets what the slots hold, but not the ranking. No swap may be under way.
    void clear();

    // After `clear`: lists the best-ranked experts, and returns the copies that make that true.
    std::vector<Move> fill(int slots);

    // `routes` has a count for each expert.
    void note(const std::vector<int>& routes, int tokens);
    Orders plan(const std::vector<int>& routes, int tokens, const Limits& limits);

    // Replaces each -1 among the routes' slots by the complement of a stand-in: a slot that nothing is writing to, and
    // that the token has no other route to, as ggml's batched products require.
    void fill_gaps(int32_t* slots, int used, int tokens) const;

    void end_swap(int slot, bool whole) { endings_[slot].store(whole ? kWhole : kFailed, std::memory_order_release); }
    void list_arrivals();

private:
    static constexpr int kAbsent = -1, kArriving = -2;
    enum Ending { kUnderWay, kWhole, kFailed };

    float worth(int slot) const { return owners_[slot] < 0 ? -1 : ranking_.score(owners_[slot]); }
    bool is_steady(int slot) const { return owners_[slot] < 0 || slots_[owners_[slot]] >= 0; }
    int victim(const std::vector<int>& routes) const;
    Move replace(int slot, int expert, int listing);

    tiers::Ranking ranking_;
    std::vector<int> slots_;   // by expert
    std::vector<int> owners_;  // by slot
    std::vector<int> under_way_;
    std::unique_ptr<std::atomic<Ending>[]> endings_;
    float fetches_owed_ = 0;  // what rounding has left over
};

}  // namespace strata::gpu
