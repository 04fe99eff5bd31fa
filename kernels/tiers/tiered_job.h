// An expert block whose weights are not all in RAM.
//
// Its routes are divided three ways: the GPU's, those in RAM, and those on their way from disk. Each waits only for
// its own weights. The results are added up in the same order as if all were in RAM.
#pragma once

#include <optional>

#include "cpu/experts.h"
#include "tiers/disk_tier.h"
#include "tiers/gpu_tier.h"

namespace strata::tiers {

struct Tiers {
    std::unique_ptr<DiskTier> disk;
    std::unique_ptr<GpuTier> gpu;
    std::map<int, Router> routers = {};  // by layer: those that have been seen to run on the CPU

    // Fills RAM from a count for each of a layer's experts. Those on the GPU need no place there.
    void warm(int layer, std::vector<float> profile) const {
        for (int expert = 0; gpu && expert < int(profile.size()); ++expert) {
            if (gpu->holds(layer, expert)) profile[expert] = 0;
        }
        disk->warm(layer, profile);
    }
};

class TieredJob final : public cpu::Job {
public:
    TieredJob(const cpu::ExpertBlock& block, int layer, const Tiers& tiers, int threads);
    void run(int thread) override;

private:
    enum Wave { kAtHand, kArriving, kWaves };

    void divide();
    void combine(int token);

    cpu::ExpertBlock block_;
    int layer_;
    DiskTier* disk_;
    GpuTier* gpu_;
    bool divided_;
    std::vector<int32_t> ids_, wave_ids_[kWaves];
    std::vector<float> weights_;
    std::vector<int> routes_;
    size_t results_, wave_workspaces_[kWaves];
    std::optional<cpu::ExpertJob> waves_[kWaves];
    std::optional<Forecast> forecast_;
    size_t forecast_workspace_ = 0;
    cpu::Phase dividing_, reading_ahead_, collecting_, combining_;
};

}  // namespace strata::tiers
