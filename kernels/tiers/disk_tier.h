// Experts that RAM can't hold. Each layer has a share of the budget as slots, and misses are read in the background
// while the hits are computed.
//
// A batch can need more experts than its layer has slots. The rest go to an overflow area that all layers share.
#pragma once

#include "cpu/experts.h"
#include "tiers/catalog.h"
#include "tiers/forecast.h"
#include "tiers/ranking.h"
#include "tiers/reader.h"

namespace strata::tiers {

constexpr int kAllRoles = (1 << kRoles) - 1;

class DiskTier final : public cpu::ExpertSource {
public:
    DiskTier(Catalog catalog, size_t budget, bool use_system_queue = true);

    bool holds(int layer) const { return layers_.count(layer); }

    // Before the first batch: fills a layer's slots with the experts that have the highest counts. One whose
    // count is negative is left out.
    void warm(int layer, const std::vector<float>& profile);

    // Gives a place to each expert that has routes, and starts reading the misses. Ends the previous batch, unless
    // this is more of it: `roles` has a bit for each that will be read, and a block's products may come one by one.
    void begin(int layer, const std::vector<int>& routes, int tokens, int slots, int roles = kAllRoles);
    bool was_hit(int expert) const { return current_->places[expert].hit; }

    // Once this batch's misses have arrived, starts reading the experts that the next layer is guessed to need.
    void read_ahead(int next_layer, const std::vector<int>& guesses);
    int forecast_depth() const { return forecast_depth_.depth(); }

    const uint8_t* matrix(int expert, int role) const override;
    void wait(int expert, int role) override;

    // Between batches: why a read has failed, or empty. Results since the last call are then wrong, and the cache
    // starts afresh.
    std::string take_error();

private:
    struct Place {
        uint8_t* memory = nullptr;
        bool hit = false;
        bool guessed = false;  // read ahead of the coming batch
        Read reads[kRoles];
    };

    struct Layer {
        const LayerFiles* files;
        Ranking ranking;
        size_t offsets[kRoles];  // in a slot
        size_t slot_bytes;
        uint8_t* memory;
        std::vector<int> owners;    // by slot: an expert, or -1
        std::vector<int> slots;     // by expert: a slot, or -1
        std::vector<Place> places;  // by expert
    };

    bool give_slot(Layer& layer, int expert, const std::vector<int>& in_use);
    void end_batch();
    void wait_for(const Place& place);
    void start_reads(Layer& layer, const std::vector<int>& experts);

    Catalog catalog_;
    Files files_;
    std::unique_ptr<uint8_t[]> memory_;
    uint8_t* overflow_ = nullptr;
    std::map<int, Layer> layers_;
    Layer* current_ = nullptr;
    std::vector<int> current_routes_;
    int roles_served_ = 0;
    ForecastDepth forecast_depth_;
    Reader reader_;  // last, so that it ends before the memory that it writes to
};

}  // namespace strata::tiers
