// The recordings of short batches.
//
// llama.cpp keeps one graph, and builds it anew for a batch of another size. So a recording is found by what its graph
// computes and where, and outlives the graph.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "gpu/driver.h"

namespace strata::gpu {

// A hash of everything that decides what a graph's launches are.
uint64_t signature_of(const Graph& graph);
uint64_t mixed(uint64_t signature, uint64_t value);

// For one thread at a time.
class Replays {
public:
    // A step's recordings, as far as they have been made. One is null if the GPU had no room for it.
    using Segments = std::vector<std::unique_ptr<Recording>>;

    // Past so many steps of all `layers`, the one that has gone unused for longest is dropped.
    explicit Replays(size_t layers) : most_blocks_(kMostSteps * layers) {}

    // Null for the first batch of a size, which may never come again. The GPU must be running no recording.
    Segments* find(Backend* backend, uint64_t signature, int tokens, size_t blocks);

    void forget(Backend* backend);

private:
    static constexpr size_t kMostSteps = 16;

    struct Entry {
        Segments segments;
        size_t blocks = 0;
        uint64_t last_use = 0;
    };

    void trim();

    size_t most_blocks_;
    uint64_t uses_ = 0;
    std::map<std::pair<Backend*, uint64_t>, Entry> entries_;
    std::map<Backend*, std::set<int>> sizes_seen_;
};

}  // namespace strata::gpu
