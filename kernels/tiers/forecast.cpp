#include "tiers/forecast.h"

#include <cmath>
#include <numeric>

namespace strata::tiers {

Forecast::Forecast(const Router& own, const Router& next, int tokens, int threads)
    : own_(own),
      next_(next),
      tokens_(tokens),
      inputs_(tokens * next.weights.columns),
      scores_(tokens * next.weights.rows),
      job_({next.weights,
            tokens,
            {inputs_.data(), next.weights.columns * sizeof(float)},
            {scores_.data(), next.weights.rows * sizeof(float)}},
           threads) {}

void Forecast::take_inputs(const cpu::Rows<const float>& inputs) {
    const int columns = next_.weights.columns;
    for (int token = 0; token < tokens_; ++token) {
        float* input = &inputs_[token * columns];
        std::copy_n(inputs.at(token), columns, input);
        if (!own_.norm || !next_.norm) continue;
        for (int column = 0; column < columns; ++column) {
            input[column] *= next_.norm[column] / (own_.norm[column] ? own_.norm[column] : 1);
        }
    }
}

std::vector<int> Forecast::guesses(int depth, int slots) {
    job_.wait();
    const int experts = next_.weights.rows, ranked = std::min(slots, experts);
    std::replace_if(scores_.begin(), scores_.end(), [](float score) { return std::isnan(score); }, 0.0f);
    std::vector<int> guesses(experts, kUnlikely), order(experts);
    for (int token = 0; token < tokens_; ++token) {
        const float* scores = &scores_[token * experts];
        std::iota(order.begin(), order.end(), 0);
        std::partial_sort(order.begin(), order.begin() + ranked, order.end(),
                          [scores](int one, int other) { return scores[one] > scores[other]; });
        for (int rank = 0; rank < ranked; ++rank) {
            guesses[order[rank]] = std::max<int>(guesses[order[rank]], rank < depth ? kRead : kKeep);
        }
    }
    return guesses;
}

}  // namespace strata::tiers
