// What the host has set for the engine, and what the engine has to report. It is shared by all GPUs.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "ggml/export.h"
#include "gpu/route_log.h"
#include "gpu/speed_meter.h"
#include "tiers/counters.h"

namespace strata::gpu {

using ggml::Code;
using ggml::Failure;

struct Settings {
    Speeds speeds;
    int swaps = 0;  // that a layer may have under way
    int threads = 1;

    // For the self-check, so that a few tokens take every path at any cache size and any speeds.
    bool force_odd_to_cpu = false;  // and no batch of up to kLongestShortBatch tokens is staged
    bool force_whole_layers = false;

    bool sends_to_cpu(int expert) const { return force_odd_to_cpu && expert % 2; }
};

// The order is part of the C interface.
enum Counter {
    kRoutes,
    kHits,
    kFetches,  // experts that were uploaded because a block had missed them
    kGuesses,  // and those that were uploaded before its routes were known
    kSwaps,
    kFailedSwaps,
    kBytes,
    kStagedBlocks,
    kUndividedBlocks,  // staged ones of a shape that the CPU can take no part of
    kRefills,
    kRecordings,
    kReplays,
    kHolds,  // blocks whose answer the launcher had to wait for
    kUnpinnedBytes,
    kCounters
};

struct Report {
    std::atomic<uint64_t> counters[kCounters] = {};
    Failure failure;                  // why results are wrong since it was last taken
    std::optional<SpeedMeter> meter;  // while speeds are measured, on tokens that must not count in the rankings
    RouteLog routes;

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
