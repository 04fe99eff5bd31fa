// An expert block whose weights are not all in RAM.
//
// Its routes are divided in two: those in RAM, which are computed first, and those on their way from disk.
// One thread starts the reads, and guesses the next layer's, while the others begin. The results are added up in the
// same order as if all were in RAM.
#pragma once

#include <optional>

#include "cpu/experts.h"
#include "tiers/disk_tier.h"

namespace strata::tiers {

struct Tiers {
    std::unique_ptr<DiskTier> disk;
    std::map<int, Router> routers = {};            // by layer: those that have been seen to run on the CPU
    std::map<int, const float*> input_norms = {};  // by layer: the factors that its experts' input is scaled by
};

class TieredJob final : public cpu::Job {
public:
    TieredJob(const cpu::ExpertBlock& block, int layer, const Tiers& tiers, int threads);
    void run(int thread) override;

private:
    enum Wave { kAtHand, kArriving, kWaves };

    void divide();
    void read();
    void combine(int token);

    cpu::ExpertBlock block_;
    int layer_;
    const Tiers& tiers_;
    DiskTier& disk_;
    bool divided_;
    std::vector<int32_t> ids_, wave_ids_[kWaves];
    std::vector<float> weights_;
    std::vector<int> routes_;
    size_t results_, wave_workspaces_[kWaves];
    std::optional<cpu::ExpertJob> waves_[kWaves];
    cpu::Phase dividing_, reading_, combining_;
};

}  // namespace strata::tiers
