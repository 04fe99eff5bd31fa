// Random weights of any type, with their dequantized values as the reference.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/job.h"
#include "cpu/matrix.h"
#include "ggml/host.h"

namespace strata::tests {

using ggml::Type;

inline std::mt19937 generator(7);
inline int passed = 0, failed = 0;

inline void check(bool holds, const std::string& what) {
    ++(holds ? passed : failed);
    if (!holds && failed < 40) std::printf("FAILED: %s\n", what.c_str());
}

inline std::string name_of(Type type) { return ggml::host().type_traits(type)->type_name; }

inline std::vector<float> random_floats(size_t count, float spread = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, spread)(generator);
    return values;
}

// The error's norm over the reference's. Not a number if any result is not one.
inline double relative_error(const std::vector<float>& results, const std::vector<double>& reference) {
    double error = 0, size = 1e-30;
    for (size_t index = 0; index < reference.size(); ++index) {
        error += (results[index] - reference[index]) * (results[index] - reference[index]);
        size += reference[index] * reference[index];
    }
    return std::sqrt(error / size);
}

// Sized exactly, so that a sanitizer sees any read past the last row.
struct RandomWeights {
    std::vector<uint8_t> bytes;
    std::vector<float> values;
    cpu::Weights view;

    RandomWeights(Type type, cpu::Instructions instructions, int rows, int columns, int experts = 1) {
        const ggml::TypeTraits& traits = *ggml::host().type_traits(type);
        const size_t row_bytes = columns / traits.blck_size * traits.type_size;
        bytes.resize(experts * rows * row_bytes);
        values.resize(size_t(experts) * rows * columns);
        if (traits.is_quantized) {
            for (size_t block = 0; block < bytes.size() / traits.type_size; ++block) {
                draw_block(traits, &bytes[block * traits.type_size], &values[block * traits.blck_size]);
            }
        } else {
            values = random_floats(values.size(), 0.05f);
            ggml::host().cpu_traits(type)->from_float(values.data(), bytes.data(), values.size());
            if (traits.to_float) traits.to_float(bytes.data(), values.data(), values.size());
        }
        view = {cpu::find_kernel(type, instructions), bytes.data(), rows, columns, row_bytes, rows * row_bytes};
    }

    template <class Value>
    double dot(int expert, int row, const Value* input) const {
        const float* weights = &values[(size_t(expert) * view.rows + row) * view.columns];
        double total = 0;
        for (int column = 0; column < view.columns; ++column) total += double(weights[column]) * input[column];
        return total;
    }

private:
    // Random bytes reach every code and scale, as no quantizer would. They are redrawn until the values are moderate.
    static void draw_block(const ggml::TypeTraits& traits, uint8_t* block, float* values) {
        for (float peak = 0; !(peak > 0.03f && peak < 0.3f);) {
            for (size_t index = 0; index < traits.type_size; ++index) block[index] = uint8_t(generator());
            traits.to_float(block, values, traits.blck_size);
            peak = 0;
            for (int index = 0; index < traits.blck_size && peak < 0.3f; ++index) {
                if (!(std::fabs(values[index]) <= peak)) peak = std::fabs(values[index]);
            }
        }
    }
};

inline void run_job(cpu::Job& job, int threads) {
    static constexpr std::align_val_t kAlignment{cpu::kCacheLine};
    const std::unique_ptr<void, void (*)(void*)> workspace(operator new(job.workspace_bytes(threads), kAlignment),
                                                           [](void* memory) { operator delete(memory, kAlignment); });
    job.attach(static_cast<uint8_t*>(workspace.get()));
    std::vector<std::thread> helpers;
    for (int thread = 1; thread < threads; ++thread) helpers.emplace_back([&job, thread] { job.run(thread); });
    job.run(0);
    for (std::thread& helper : helpers) helper.join();
}

// Every type that has a kernel of its own, then some that have none.
inline const std::vector<Type> kTypes = {
    Type::Q2_0,   Type::Q4_0,  Type::Q8_0,    Type::Q4_K,  Type::Q5_K,   Type::Q6_K,    Type::MXFP4, Type::IQ4_NL,
    Type::IQ4_XS, Type::IQ3_S, Type::IQ3_XXS, Type::IQ2_S, Type::IQ2_XS, Type::IQ2_XXS, Type::IQ1_M, Type::IQ1_S,
    Type::Q2_K,   Type::Q3_K,  Type::Q5_0,    Type::F16,   Type::BF16,   Type::F32,     Type::Q4_1,  Type::Q5_1};

// Odd multiples of the block, which leave a strip part empty where the type allows it.
inline int columns_for(Type type, int blocks) {
    return std::max(32, int(ggml::host().type_traits(type)->blck_size)) * blocks;
}

extern const cpu::AttentionKernels* const kEmulatedWideAttention;  // null if it was not built

void test_products(cpu::Instructions instructions);
void test_experts(cpu::Instructions instructions);
void test_attention(const cpu::AttentionKernels& kernels);
void test_sparse_attention(cpu::Instructions instructions);
void test_delta_net(cpu::Instructions instructions);
void test_sequence();
void test_claims();
void test_tiers();

}  // namespace strata::tests
