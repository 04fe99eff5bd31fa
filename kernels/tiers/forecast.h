// Guesses the next layer's experts, so that the disk can work while that layer's attention is computed.
//
// One layer's input is much like the next's, so the next layer's router is applied to it early. A guess decides only
// what is read when: the experts that run are still those that the model routes to.
#pragma once

#include <vector>

#include "cpu/dense.h"

namespace strata::tiers {

struct Router {
    cpu::Weights weights;
    const float* norm;  // the factors that its input has been scaled by, or null
};

// How many of a token's best guesses are worth reading.
class ForecastDepth {
public:
    int depth() const { return recent_misses_ < kLeastMisses ? 0 : int(depth_); }

    // Settles where wrong guesses add a set share to the reads, which is at 0 for a model that can't be foreseen.
    void note_batch(int misses, int wrong_guesses, int slots) {
        recent_misses_ += (misses - recent_misses_) / 64;
        depth_ = std::clamp(depth_ + (kWaste * misses - wrong_guesses) / 8, 0.0f, float(slots));
    }

private:
    static constexpr float kWaste = 0.025f;
    static constexpr float kLeastMisses = 1;  // per layer: with fewer, the extra product costs more than it saves

    float depth_ = 1, recent_misses_ = 0;
};

// What to do about each expert of a layer.
enum Guess { kUnlikely, kKeep, kRead };

// The forecast for one batch.
class Forecast {
public:
    Forecast(const Router& own, const Router& next, int tokens, int threads);
    Forecast(const Forecast&) = delete;

    // In this order, with the job run in between.
    void take_inputs(const cpu::Rows<const float>& inputs);
    std::vector<int> guesses(int depth, int slots);

    cpu::DenseJob& job() { return job_; }

private:
    Router own_, next_;
    int tokens_;
    std::vector<float> inputs_, scores_;
    cpu::DenseJob job_;
};

}  // namespace strata::tiers
