// Runs a graph of more tokens than the slots can serve. For each block, the experts that the GPU is to compute are put
// together in a stage, in borrowed room, while the CPU computes the others.
//
//   the GPU                          the bus                         the calling thread
//   the layer's dense part           guesses, to a landing area      waits for the routes, and divides the misses
//   gathers hits and right guesses   its share of the misses         its share of the misses
//   products                         the next layer's guesses
//   unpacks the CPU's rows
//
// In a batch so long that every absent expert is guessed, the landing area is itself the stage. No kernel here waits
// for the host, so the calling thread may call the driver too.
#pragma once

#include "gpu/cache.h"
#include "gpu/host_block.h"
#include "gpu/launcher.h"
#include "gpu/pieces.h"

namespace strata::gpu {

class StagedBatches {
public:
    StagedBatches(Cache& cache, HostRunner& host, Launcher& launcher, Compute compute, const Settings& settings,
                  Report& report);

    // Returns when the GPU has finished.
    void run(Backend* backend, const Graph& graph, const std::vector<Block>& blocks);

private:
    // Experts that are uploaded before their block's routes are known.
    struct Landing {
        Stacks stacks;
        std::vector<Move> guesses;
        bool is_stage = false;
    };

    struct Stage {
        Stacks stacks;
        int count = 0;            // of its places that are taken
        std::vector<int> places;  // by expert, or -1 for one that the GPU doesn't compute
        std::vector<Move> uploads;
        std::vector<int> computed;                       // by the CPU
        int gathers = 0, adoptions = 0, cpu_routes = 0;  // how many of each are listed in the pinned buffers
    };

    std::vector<int> guess(const Block& block, bool may_read_disk) const;
    Landing plan_landing(const Block& block, Span taken);
    void upload(const Stacks& target, const std::vector<Transfer>& transfers);
    void start_landing(const Landing& landing);

    Stage divide(const Block& block, const std::vector<int>& routes, const Landing& landing, int most_cpu_routes) const;
    Stage plan_stage(const Graph& graph, const Block& block, const std::vector<int>& routes, const Landing& landing);
    void list_routes(const Block& block, Stage& stage);
    void list_gathers(const Block& block, const Landing& landing, Stage& stage);
    void list_adoptions(Layer& layer, Stage& stage);
    void count(const Layer& layer, const std::vector<int>& routes, const Stage& stage);

    void launch_products(Backend* backend, const Graph& graph, const Block& block, Piece piece, const Stage& stage,
                         const std::vector<Transfer>& uploads);
    void pack_rows(Backend* backend, const Block& block, const Tensor* tensor, uint8_t* packed, int routes,
                   bool unpacks);
    void run_blocks(Backend* backend, const Graph& graph, const std::vector<Block>& blocks);

    Cache& cache_;
    PinnedBuffers& pinned_;
    HostRunner& host_;
    Launcher& launcher_;
    const Settings& settings_;
    Report& report_;
    PieceRunner pieces_;
    Memory places_;  // the ids that ggml's products are given
    Marker uploaded_, gathered_, packed_;
    std::future<void> landing_;  // the upload of the next block's guesses, which keeps their transfers alive
    Failure upload_failure_;     // the launcher's, until the batch has ended
};

}  // namespace strata::gpu
