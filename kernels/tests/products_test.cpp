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
    const Type type = weights.view.kernel->type;
    const bool scale_is_last = type == Type::Q2_K || type == Type::Q3_K || type == Type::Q6_K || type == Type::IQ1_M;
    for (size_t block = 0; block < weights.bytes.size(); block += traits.type_size) {
        std::fill_n(&weights.bytes[block + (scale_is_last ? 0 : 4)], traits.type_size - (scale_is_last ? 8 : 4), 0xff);
    }
    traits.to_float(weights.bytes.data(), weights.values.data(), weights.values.size());
}

// Rows that end in part of a vector, and rows longer than a panel holds.
void check_float_shapes(cpu::Instructions instructions) {
    for (const Type type : {Type::F32, Type::F16, Type::BF16}) {
        for (const int columns : {3, 77, 2344}) {
            const RandomWeights weights(type, instructions, 35, columns);
            const double tolerance = weights.view.kernel->native ? 1e-5 : 0.015;
            check_all_batches(weights, random_floats(kMostTokens * columns), tolerance, columns > 100 ? 13 : 1);
        }
    }
}

// The number of threads follows the machine's load, which must not show in a reply.
void check_any_threads(cpu::Instructions instructions) {
    constexpr int kRows = 70, kColumns = 256;
    for (const Type type : {Type::Q4_0, Type::BF16}) {
        const RandomWeights weights(type, instructions, kRows, kColumns);
        for (const int tokens : {1, 5, 203}) {
            std::vector<float> inputs = random_floats(tokens * kColumns);
            const auto results_with = [&](int threads) {
                std::vector<float> results(tokens * kRows, NAN);
                cpu::DenseJob job({weights.view,
                                   tokens,
                                   {inputs.data(), kColumns * sizeof(float)},
                                   {results.data(), kRows * sizeof(float)}},
                                  threads);
                run_job(job, threads);
                return results;
            };
            check(results_with(1) == results_with(16), name_of(type) + " is the same on 1 thread and 16");
        }
    }
}

}  // namespace

void test_products(cpu::Instructions instructions) {
    check_float_shapes(instructions);
    check_any_threads(instructions);
    for (const Type type : kTypes) {
        for (const auto& [rows, blocks] : {std::pair{37, 5}, {1, 3}, {32, 4}}) {
            const int columns = columns_for(type, blocks);
            RandomWeights weights(type, instructions, rows, columns);
            const bool native = weights.view.kernel->native;
            // ggml rounds the sum of a block's inputs to a half float, for the types with an offset.
            const double tolerance = native ? 1e-4 : 1e-3;
            check_all_batches(weights, exact_inputs(columns, native), tolerance, rows == 37 ? 1 : 7);
            if (rows != 32) continue;
            check_all_batches(weights, random_floats(kMostTokens * columns), 0.015, 8);
            check_all_batches(weights, std::vector<float>(kMostTokens * columns), 1e-9, 32);
            if (!native || !ggml::host().type_traits(type)->is_quantized) continue;
            saturate_codes(weights);
            check_all_batches(weights, exact_inputs(columns, true), 1e-4, 8);
        }
    }
}

}  // namespace strata::tests
