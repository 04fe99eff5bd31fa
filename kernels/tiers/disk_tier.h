// Experts that RAM can't hold. The budget is divided into slots, a like share for each layer, and misses are read in
// the background while the hits are computed.
//
// A batch can need more experts than its layer has slots. The rest overflow into the start of the memory, which
// empties the slots there. The layers' slots are interleaved, so that each loses only a few.
#pragma once

#include <functional>

#include "cpu/experts.h"
#include "tiers/catalog.h"
#include "tiers/forecast.h"
#include "tiers/ranking.h"
#include "tiers/reader.h"
#include "tiers/stall_timer.h"

namespace strata::tiers {

constexpr int kAllRoles = (1 << kRoles) - 1;

// An expert's matrices in their slot, which keeps them until the last copy of `hold` is dropped, on any thread.
struct Loan {
    const uint8_t* matrices[kRoles];
    std::shared_ptr<void> hold;
};

// One thread at a time may call it, while any number read matrices that are at hand or have been fetched.
class DiskTier final : public cpu::ExpertSource {
public:
    DiskTier(Catalog catalog, size_t budget, bool use_system_queue = true);

    bool holds(int layer) const { return layers_.count(layer); }
    int layer_after(int layer) const;  // the next that it holds, or -1
    int experts_in(int layer) const { return layers_.at(layer).files->experts; }

    // Before the first batch: fills a layer's slots with the experts that have the highest counts. One whose count is
    // negative is left out.
    void warm(int layer, const std::vector<float>& profile);

    // Gives a place to each expert that has routes. Ends the previous batch, unless this is more of it: `roles` has a
    // bit for each that will be read, and a block's products may come one by one.
    void begin(int layer, const std::vector<int>& routes, int tokens, int slots, int roles = kAllRoles);
    bool is_at_hand(int expert) const { return current_->places[expert].at_hand; }

    // Starts reading the batch's misses.
    void fetch();

    // Then starts reading the experts that another layer is guessed to need.
    void read_ahead(int next_layer, const std::vector<int>& guesses);
    int forecast_depth() const { return forecast_depth_.depth(); }

    const uint8_t* matrix(int expert, int role) const override;
    void wait(int expert, int role) override;

    // These are for a GPU's uploads, and are called while no batch is being computed.

    // Where each slot starts, in rising order, and then where the last one ends.
    std::vector<uint8_t*> slot_bounds() const;
    bool has_in_slot(int layer, int expert);

    // Whether a batch of so many experts would fit the layer's slots. If not, it may have to wait for any loan to end.
    bool has_room_for(int layer, int experts) const;

    // The expert must be in a slot.
    Loan lend(int layer, int expert);

    // Between batches: why a read has failed, or empty. Results since the last call are then wrong, and the cache
    // starts afresh.
    std::string take_error();

private:
    static constexpr int kNone = -1;

    struct Place {
        int slot = kNone;
        size_t offset = 0;     // in the memory: its slot's, or where it has overflowed to
        bool at_hand = false;  // it had arrived when the current batch began
        bool guessed = false;  // it was read ahead, and its layer has not run since
        Read reads[kRoles];
        std::atomic<int> loans{0};

        bool has_arrived() const { return std::all_of(reads, reads + kRoles, std::mem_fn(&Read::is_done)); }
    };

    struct Slot {
        size_t offset;
        int owner = kNone;
    };

    struct Layer {
        explicit Layer(const LayerFiles& files);

        const LayerFiles* files;
        Ranking ranking;
        size_t offsets[kRoles];  // in a slot
        size_t slot_bytes = 0;
        std::vector<Slot> slots;    // by rising offset
        std::vector<Place> places;  // by expert
    };

    const uint8_t* matrix_in(const Layer& layer, int expert, int role) const;
    void lay_out_slots(size_t budget);
    void reserve_overflow(const Layer& layer, int experts);
    static float worth(const Layer& layer, const Slot& slot, const std::vector<int>& in_use);
    bool give_slot(Layer& layer, int expert, const std::vector<int>& in_use);
    void evict(Layer& layer, Slot& slot);
    void end_batch();
    void wait_for(const Place& place);
    void start_reads(Layer& layer, const std::vector<int>& experts);

    Catalog catalog_;
    Files files_;
    std::unique_ptr<uint8_t[]> allocation_;
    uint8_t* memory_ = nullptr;
    size_t overflow_bytes_ = 0;  // of the current batch
    std::map<int, Layer> layers_;
    Layer* current_ = nullptr;
    std::vector<int> current_routes_, unread_;
    int roles_served_ = 0;
    ForecastDepth forecast_depth_;
    StallTimer stalls_;
    Reader reader_;  // last, so that it ends before the memory that it writes to
};

}  // namespace strata::tiers
