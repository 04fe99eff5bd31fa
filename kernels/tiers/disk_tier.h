// Experts that RAM can't hold. Each layer has a share of the budget as slots, and misses are read in the background
// while the hits are computed.
//
// A batch can need more experts than its layer has slots. The rest go to an overflow area that all layers share.
#pragma once

#include "cpu/experts.h"
#include "tiers/catalog.h"
#include "tiers/ranking.h"
#include "tiers/reader.h"

namespace strata::tiers {

class DiskTier final : public cpu::ExpertSource {
public:
    DiskTier(Catalog catalog, size_t budget, bool use_system_queue = true);

    bool holds(int layer) const { return layers_.count(layer); }

    // Before the first batch: fills a layer's slots with the experts that have the highest counts above zero.
    void warm(int layer, const std::vector<float>& profile);

    // Gives a place to each expert that has routes, and starts reading the misses. Ends the previous batch.
    void begin(int layer, const std::vector<int>& routes, int tokens);
    bool was_hit(int expert) const { return places_[expert].hit; }

    const uint8_t* matrix(int expert, int role) override;

    // Why a read failed, or empty. The results of that batch are wrong.
    std::string error() { return reader_.error(); }

private:
    struct Layer {
        const LayerFiles* files;
        Ranking ranking;
        size_t offsets[kRoles];  // in a slot
        size_t slot_bytes;
        uint8_t* memory;
        std::vector<int> owners;  // by slot: an expert, or -1
        std::vector<int> slots;   // by expert: a slot, or -1
    };

    struct Place {
        uint8_t* memory = nullptr;
        bool hit = false;
        Read reads[kRoles];
    };

    int take_slot(Layer& layer, const std::vector<int>& routes);
    void start_reads(Layer& layer, const std::vector<int>& experts);

    Catalog catalog_;
    Files files_;
    std::unique_ptr<uint8_t[]> memory_;
    uint8_t* overflow_ = nullptr;
    std::map<int, Layer> layers_;
    Layer* current_ = nullptr;
    std::unique_ptr<Place[]> places_;
    Reader reader_;  // last, so that it ends before the memory that it writes to
};

}  // namespace strata::tiers
