#include "tiers/forecast.h"

#include <cmath>
#include <memory>
#include <numeric>

#include "cpu/dense.h"
#include "ggml/host.h"

namespace strata::tiers {
namespace {

constexpr ggml::Type kCopyType = ggml::Type::Q4_0;

struct alignas(cpu::kCacheLine) Line {
    uint8_t bytes[cpu::kCacheLine];
};

}  // namespace

bool Router::can_copy(const cpu::Weights& weights) {
    return weights.kernel && weights.columns % ggml::host().type_traits(kCopyType)->blck_size == 0;
}

Router::Router(const cpu::Weights& weights, const float* norm) : norm_(norm) {
    const ggml::TypeTraits& traits = *ggml::host().type_traits(kCopyType);
    const ggml::ToFloat to_float = ggml::host().type_traits(weights.kernel->type)->to_float;  // null for F32
    const size_t row_bytes = weights.columns / traits.blck_size * traits.type_size;
    bytes_.resize(weights.rows * row_bytes);
    std::vector<float> values(weights.columns);
    for (int row = 0; row < weights.rows; ++row) {
        if (to_float) to_float(weights.at(0, row), values.data(), weights.columns);
        const float* floats = to_float ? values.data() : reinterpret_cast<const float*>(weights.at(0, row));
        traits.from_float_ref(floats, &bytes_[row * row_bytes], weights.columns);
    }
    weights_ = {cpu::find_kernel(kCopyType), bytes_.data(), weights.rows, weights.columns, row_bytes, 0};
}

std::vector<float> Router::scores(const cpu::Rows<const float>& inputs, const float* their_norm, int tokens) const {
    const int columns = weights_.columns;
    std::vector<float> scaled(tokens * columns), scores(tokens * weights_.rows);
    for (int token = 0; token < tokens; ++token) {
        float* input = &scaled[token * columns];
        std::copy_n(inputs.at(token), columns, input);
        for (int column = 0; norm_ && their_norm && column < columns; ++column) {
            input[column] *= norm_[column] / (their_norm[column] ? their_norm[column] : 1);
        }
    }
    cpu::DenseJob job(
        {weights_, tokens, {scaled.data(), columns * sizeof(float)}, {scores.data(), weights_.rows * sizeof(float)}},
        1);
    const std::unique_ptr<Line[]> workspace(new Line[job.workspace_bytes(1) / sizeof(Line)]);
    job.attach(workspace[0].bytes);
    job.run(0);
    std::replace_if(scores.begin(), scores.end(), [](float score) { return std::isnan(score); }, 0.0f);
    return scores;
}

std::vector<int> Router::guesses(const cpu::Rows<const float>& inputs, const float* their_norm, int tokens, int depth,
                                 int slots) const {
    const std::vector<float> all_scores = scores(inputs, their_norm, tokens);
    const int experts = weights_.rows, ranked = std::min(slots, experts);
    std::vector<int> guesses(experts, kUnlikely), order(experts);
    for (int token = 0; token < tokens; ++token) {
        const float* scores = &all_scores[token * experts];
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
