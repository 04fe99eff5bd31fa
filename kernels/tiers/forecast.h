// Guesses the next layer's experts, so that the disk can work while that layer's attention is computed.
//
// One layer's input is much like the next's, so the next layer's router is applied to it early. A guess decides only
// what is read when: the experts that run are still those that the model routes to.
#pragma once

#include <vector>

#include "cpu/job.h"
#include "cpu/matrix.h"

namespace strata::tiers {

// How many of a token's best guesses are worth reading.
class ForecastDepth {
public:
    int depth() const { return recent_misses_ < kLeastMisses ? 0 : int(depth_); }

    // Settles where wrong guesses add a set share to the reads, which is at 0 for a model that can't be foreseen.
    // They cost little while the disk has time to spare, but they hold up one that is behind.
    void note_batch(int misses, int wrong_guesses, bool disk_is_behind, int slots) {
        recent_misses_ += (misses - recent_misses_) / 64;
        const float allowed = (disk_is_behind ? kLeastWaste : kMostWaste) * misses;
        depth_ = std::clamp(depth_ + (allowed - wrong_guesses) / 8, 0.0f, slots + 0.99f);
    }

private:
    static constexpr float kLeastWaste = 0.03f, kMostWaste = 0.17f;
    static constexpr float kLeastMisses = 0.25f;  // per layer: with fewer, the extra product costs more than it saves

    float depth_ = 1, recent_misses_ = 0;
};

// What to do about each expert of a layer.
enum Guess { kUnlikely, kKeep, kRead };

// A coarse copy of a layer's router. The original is often in F32, and takes as long to read as several experts.
class Router {
public:
    // `norm` has the factors that the router's input is scaled by, or is null.
    Router(const cpu::Weights& weights, const float* norm);
    Router(const Router&) = delete;

    static bool can_copy(const cpu::Weights& weights);
    bool takes(int columns, int experts) const { return weights_.columns == columns && weights_.rows == experts; }

    // A Guess for each expert, from an earlier layer's inputs, which have been scaled by `their_norm`. The best
    // `depth` of each token are to be read, and the best `slots` kept.
    std::vector<int> guesses(const cpu::Rows<const float>& inputs, const float* their_norm, int tokens, int depth,
                             int slots) const;

private:
    std::vector<float> scores(const cpu::Rows<const float>& inputs, const float* their_norm, int tokens) const;

    std::vector<uint8_t> bytes_;
    cpu::Weights weights_;
    const float* norm_;
};

}  // namespace strata::tiers
