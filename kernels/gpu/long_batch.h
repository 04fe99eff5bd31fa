// Runs a graph of many tokens, which uses nearly every expert. Each layer's experts are put together in VRAM, from the
// cache and from the host, while the layer before it computes.
#pragma once

#include "gpu/blocks.h"
#include "gpu/cache.h"

namespace strata::gpu {

class LongBatches {
public:
    LongBatches(Cache& cache, Compute compute, Report& report);

    // Returns when the GPU has finished.
    void run(Backend* backend, const Graph& graph, const std::vector<Block>& blocks);

private:
    // Room for one layer's experts.
    struct Stage {
        uint8_t* place;
        Marker uploaded, vacated;
    };

    void upload(const Layer& layer, Stage& stage);
    void compute_block(Backend* backend, const Graph& graph, const Block& block, Stage& stage, uint8_t* notes);
    void count(const Block& block, const uint8_t* notes);

    Cache& cache_;
    Compute compute_;
    Report& report_;
    std::vector<Stage> stages_;
    GrowingMemory notes_;  // for each block: the moves out of the cache, and then the ids
};

}  // namespace strata::gpu
