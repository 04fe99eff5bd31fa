// One GPU's expert engine. It is given the graphs that ggml's scheduler means for the GPU's backends.
#pragma once

#include "gpu/short_batch.h"
#include "gpu/staged_batch.h"

namespace strata::gpu {

// Graphs with experts come from one thread. Others, such as a picture encoder's, may come from any thread meanwhile.
class Engine {
public:
    // Whether a tensor is in this GPU's memory for experts, and of which kind.
    enum class Residence { Elsewhere, Mapped, Unpinned, Pinned };
    using FindResidence = std::function<Residence(const Tensor*)>;

    // Takes over `upload_stream`, which is one of the GPU's backends as ggml made it.
    Engine(std::deque<Layer> layers, Budget budget, Backend* upload_stream, MakeDriver make_driver,
           FindResidence residence_of, PinnedBuffers& pinned, HostExperts& host, const Settings& settings,
           Report& report);

    Cache& cache() { return cache_; }

    // A new graph is about to be allocated.
    void optimize(Backend* backend, Graph& graph, const OptimizeParameters& parameters);

    // Throws if the GPU can't go on. Lesser failures go to the report.
    Status compute(Backend* backend, Graph& graph);

    // The backend is about to be freed, and its compute buffer may be gone.
    void forget(Backend* backend);

private:
    // One of the parts into which the scheduler has split a graph.
    struct Split {
        std::vector<Block> blocks;
        bool is_staged;
        std::unique_ptr<ShortBatches::Program> program;
    };

    // What is known of the graph that a backend was last given.
    struct Survey {
        bool is_done = false, is_long = false;
        std::map<uint64_t, Split> splits;  // by uid
    };

    Layer* layer_of(const Tensor* node);
    std::vector<Block> blocks_in(const Graph& graph);
    bool is_long(const Graph& graph) const;
    void share_compute_buffer(const Graph& graph, Buffer* buffer, bool is_staged);
    void drop_survey(Backend* backend);
    Split* split_of(Backend* backend, const Graph& graph);
    void run(Backend* backend, const Graph& graph, Split& split);

    Compute compute_;
    FindResidence residence_of_;
    const Settings& settings_;
    Report& report_;
    Cache cache_;
    HostRunner host_;
    Launcher launcher_;
    ShortBatches short_batches_;
    StagedBatches staged_batches_;
    // Whose compute buffer has slots in it. It runs before a draft head's.
    std::atomic<Backend*> model_backend_{nullptr};
    std::mutex surveys_mutex_;  // for the map itself: each survey is used only by its backend's thread
    std::map<Backend*, Survey> surveys_;
};

}  // namespace strata::gpu
