// Runs a graph of a few tokens in one pass, dividing each block's routes between the GPU's slots and the CPU.
//
//   the GPU's stream                          the calling thread
//   Post     ids and inputs             -->   plans the block
//   Fetch    slots, and some misses     <--   orders
//   ggml     products, shared expert          computes the other misses
//   Collect  the CPU's rows             <--   answers
//
// No launch depends on the routes, so the whole step is recorded once and then replayed. Where the CPU could rightly
// need longer than a kernel may wait, the step is cut into segments, and the launcher does the waiting between them.
#pragma once

#include "gpu/cache.h"
#include "gpu/host_block.h"
#include "gpu/launcher.h"
#include "gpu/pieces.h"
#include "gpu/replays.h"

namespace strata::gpu {

class ShortBatches {
public:
    // What is worked out once for a graph, and holds until the slots move.
    struct Program {
        struct Step {
            Step(const Block& block, HostRunner& runner) : block(block), host(block, runner) {}

            Block block;
            HostBlock host;
            std::vector<Tensor> slots;  // in place of each product's weights
            Tensor ids;
            Piece before, during;
            int most_fetches;
            bool is_large;      // the CPU may need long even with every expert in RAM
            bool ends_segment;  // if it is large, or the CPU may have to read from disk
        };

        std::deque<Step> steps;
        Piece after;
        std::vector<Layer*> layers;
        int layout;
        uint64_t uid;                       // its pieces' uid, where it can't be recorded
        std::optional<uint64_t> signature;  // where it can
    };

    ShortBatches(Cache& cache, HostRunner& host, Launcher& launcher, Compute compute, const Settings& settings,
                 Report& report);

    // Every block must pass HostBlock::can_copy.
    std::unique_ptr<Program> compile(Backend* backend, const Graph& graph, const std::vector<Block>& blocks);

    // Returns when the GPU has finished.
    void run(Backend* backend, const Graph& graph, Program& program);

    // The backend is about to be freed.
    void forget(Backend* backend) { replays_.forget(backend); }

private:
    using Step = Program::Step;

    // What the calling thread has decided for a block.
    struct Orders {
        std::vector<int> routes;  // by expert
        Division division;
        std::vector<Move> swaps;
        bool reads_disk;
    };

    // On the launcher's thread. Blocks are numbered from 1.
    void feed(Backend* backend, const Graph& graph, Program& program);
    void launch_after(Backend* backend, const Graph& graph, Program& program, uint32_t number);
    void await_host(Backend* backend, uint32_t number);

    // On the calling thread.
    bool answer(const Program& program);
    bool await_post(uint32_t number);
    Orders order(const Step& step, uint32_t number);
    int withhold(const Block& block, const Orders& orders);
    void let_launch(uint32_t number);

    Cache& cache_;
    HostRunner& host_;
    Launcher& launcher_;
    const Settings& settings_;
    Report& report_;
    Mailbox& mailbox_;
    Memory routes_;
    PieceRunner pieces_;
    Replays replays_;
    std::vector<Transfer> fetches_;        // which the GPU may be reading, until it posts the next block
    std::atomic<uint32_t> heard_{0};       // the last block that the GPU is known to have posted
    std::atomic<uint32_t> ran_dry_at_{0};  // a block up to this one that isn't posted yet never will be
    std::mutex mutex_;
    std::condition_variable progressed_;
    uint32_t progress_ = 0;  // the last block that the launcher need not wait for
};

}  // namespace strata::gpu
