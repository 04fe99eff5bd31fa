// A tier that computes some of a batch's experts elsewhere, while the CPU computes the rest.
#pragma once

#include <string>
#include <vector>

#include "cpu/experts.h"
#include "tiers/catalog.h"

namespace strata::tiers {

class GpuTier {
public:
    virtual ~GpuTier() = default;

    virtual bool holds(int layer, int expert) const = 0;

    // Starts on the experts that it holds, and zeroes their entries in `routes`, which has a count for each expert.
    virtual void begin(int layer, const cpu::ExpertBlock& block, std::vector<int>& routes) = 0;

    // Waits for them, and stores each route's result in `results`, by token and slot.
    virtual void finish(const cpu::Rows<float>& results) = 0;

    // Why the GPU failed, or empty.
    virtual std::string error() = 0;
};

struct GpuSettings {
    std::map<int, int> devices;                 // by layer
    std::map<int, size_t> budgets;              // bytes, by device
    std::map<int, std::vector<float>> profile;  // by layer: how often each expert has been used
    int swaps = 0;                              // copies that a layer may have under way
};

// Checks itself against the CPU's kernels. Throws std::runtime_error, with the reason, if it can't be used.
std::unique_ptr<GpuTier> open_gpu_tier(const Catalog& catalog, const GpuSettings& settings);

}  // namespace strata::tiers
