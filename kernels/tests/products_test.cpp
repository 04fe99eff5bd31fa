#include "cpu/dense.h"
#include "tests/support.h"

namespace strata::tests {
namespace {

constexpr int kMostTokens = 64;

// Inputs that 8-bit quantization holds exactly, so that the tolerance can be tight enough to catch one wrong weight.
// Each group of 32 has its own scale, except for ggml's dot products, some of which have one per 256.
std::vector<float> exact_inputs(int columns, bool varied_scales) {
    std::vector<float> inputs(kMostTokens * columns);
    for (size_t group = 0; group < inputs.size(); group += 32) {
        const float scale = varied_scales ? std::ldexp(1.0f, -int(generator() % 4)) : 1;
        // The first token is as large as can be, to find any 16-bit sum that overflows.
        for (int n = 0; n < 32; ++n)
            inputs[group + n] = scale * (int(group) < columns ? 127 : int(generator() % 255) - 127);
        inputs[group + generator() % 32] = scale * 127;
    }
    return inputs;
}

void check_all_batches(const RandomWeights& weights, std::vector<float> inputs, double tolerance, int stride) {
    const int rows = weights.view.rows, columns = weights.view.columns;
    std::vector<double> reference;
    for (int tokens = 1; tokens <= kMostTokens; ++tokens) {
        for (int row = 0; row < rows; ++row) reference.push_back(weights.dot(0, row, &inputs[(tokens - 1) * columns]));
        if (tokens % stride != 0) continue;
        std::vector<float> results(reference.size(), NAN);
        const int threads = tokens % 16 == 0 ? 3 : 1;
        cpu::DenseJob job(
            {weights.view, tokens, {inputs.data(), columns * sizeof(float)}, {results.data(), rows * sizeof(float)}},
            threads);
        run_job(job, threads);
        const double error = relative_error(results, reference);
        check(error < tolerance, name_of(weights.view.kernel->type) + ", " + std::to_string(rows) + " x " +
                                     std::to_string(columns) + ", " + std::to_string(tokens) + " tokens: error " +
                                     std::to_string(error));
    }
}

// Codes with every bit set are the largest that most types have.
void saturate_codes(RandomWeights& weights) {
    const ggml::TypeTraits& traits = *ggml::host().type_traits(weights.view.kernel->type);
    const bool scale_is_last = weights.view.kernel->type == Type::Q6_K || weights.view.kernel->type == Type::IQ1_M;
    for (size_t block = 0; block < weights.bytes.size(); block += traits.type_size) {
        std::fill_n(&weights.bytes[block + (scale_is_last ? 0 : 4)], traits.type_size - (scale_is_last ? 8 : 4), 0xff);
    }
    traits.to_float(weights.bytes.data(), weights.values.data(), weights.values.size());
}

}  // namespace

void test_products(cpu::Instructions instructions) {
    for (const Type type : kTypes) {
        for (const auto& [rows, blocks] : {std::pair{37, 5}, {1, 3}, {32, 4}}) {
            const int columns = columns_for(type, blocks);
            RandomWeights weights(type, instructions, rows, columns);
            const bool native = weights.view.kernel->native;
            check_all_batches(weights, exact_inputs(columns, native), 1e-4, rows == 37 ? 1 : 7);
            if (rows != 32) continue;
            check_all_batches(weights, random_floats(kMostTokens * columns), 0.015, 8);
            check_all_batches(weights, std::vector<float>(kMostTokens * columns), 1e-9, 32);
            if (!native || type == Type::F32) continue;
            saturate_codes(weights);
            check_all_batches(weights, exact_inputs(columns, true), 1e-4, 8);
        }
    }
}

}  // namespace strata::tests
