// Runs a graph of a few tokens in one pass, dividing each block's routes between the GPU's slots and the CPU.
//
//   the GPU's stream                          the calling thread
//   Post     ids and inputs             -->   plans the block
//   Fetch    slots, and some misses     <--   orders
//   ggml     products, shared expert          computes the other misses
//   Collect  the CPU's rows             <--   answers
#pragma once

#include "ggml/executor.h"
#include "gpu/cache.h"
#include "gpu/host_block.h"
#include "gpu/launcher.h"

namespace strata::gpu {

class ShortBatches {
public:
    // What is worked out once for a graph, and holds until the slots move.
    struct Program {
        struct Step {
            Step(const Block& block, HostMemory& memory) : block(block), host(block, memory) {}

            Block block;
            HostBlock host;
            std::vector<Tensor> slots;  // in place of each product's weights
            Tensor ids;
            Piece before, during;
        };

        std::deque<Step> steps;
        Piece after;
        std::vector<Layer*> layers;
        int layout;
    };

    ShortBatches(Cache& cache, Compute compute, const Settings& settings, Report& report);

    // Every block must pass HostBlock::can_copy.
    std::unique_ptr<Program> compile(const Graph& graph, const std::vector<Block>& blocks);

    // Returns when the GPU has finished.
    void run(Backend* backend, const Graph& graph, Program& program);

private:
    using Step = Program::Step;

    int most_fetches(const Block& block) const;
    bool may_take_long(const Block& block) const;
    void feed(Backend* backend, const Graph& graph, Program& program, uint32_t number);
    void launch(Backend* backend, const Graph& graph, Step& step, uint32_t number);
    void await_host(Backend* backend, uint32_t number, bool until_idle);
    void note_progress(uint32_t number);
    bool await_post(uint32_t number);
    std::vector<Move> order(const Block& block, uint32_t number);  // returns the fetches
    bool withhold(const Block& block, const std::vector<Move>& fetches);
    void answer(const Program& program, uint32_t number);

    Cache& cache_;
    Compute compute_;
    const Settings& settings_;
    Report& report_;
    Memory mailbox_memory_, routes_;
    Mailbox& mailbox_;
    HostMemory host_memory_;
    ggml::Executor executor_;
    std::vector<int> routes_by_expert_;
    uint32_t blocks_run_ = 0;
    std::atomic<bool> stream_ended_{false};
    std::mutex mutex_;
    std::condition_variable progressed_;
    uint32_t progress_ = 0;  // the last block that the launcher need not wait for
    Launcher launcher_;
};

}  // namespace strata::gpu
