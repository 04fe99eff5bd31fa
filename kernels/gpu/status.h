// What the host has set for the engine, and what the engine has to report. It is shared by all GPUs.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "ggml/export.h"
#include "tiers/counters.h"

namespace strata::gpu {

using ggml::Code;
using ggml::Failure;

struct Settings {
    float fetch_share = 0;
    int swaps = 0;  // that a layer may have under way
    int threads = 1;
    int short_batch = 256;          // tokens; a longer batch is staged
    bool force_odd_to_cpu = false;  // for the self-check, so that the CPU has experts to compute at any cache size
    bool on_disk = false;           // whether the CPU may have to wait for a read
};

// The order is part of the C interface.
enum Counter {
    kRoutes,
    kHits,
    kFetches,
    kSwaps,
    kFailedSwaps,
    kBytes,
    kStagedBlocks,
    kRefills,
    kUnpinnedBytes,
    kCounters
};

struct Report {
    std::atomic<uint64_t> counters[kCounters] = {};
    Failure failure;  // why results are wrong since it was last taken

    void count(Counter counter, uint64_t amount = 1) { counters[counter].fetch_add(amount, std::memory_order_relaxed); }

    // Routes to one expert that ran on the GPU.
    void count_routes(int layer, int experts, int expert, int routes, bool hit) {
        std::atomic<uint64_t>* counts = tiers::routing_counts(layer, experts);
        if (!counts) return;
        counts[expert].fetch_add(routes, std::memory_order_relaxed);
        count(kRoutes, routes);
        count(kHits, hit ? routes : 0);
    }

    void fail(const Failure& another) {
        if (!failure) failure = another;
    }
};

}  // namespace strata::gpu
