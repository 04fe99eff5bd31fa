// The table of kernels by type. The portable ones lean on ggml's dot products.
#include "cpu/kernel.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/instructions.h"
#include "ggml/host.h"

namespace strata::cpu {
namespace {

using Table = std::array<Kernel, size_t(ggml::Type::Count)>;

void multiply_with_ggml(const Kernel& kernel, const Product& product) {
    const ggml::DotProduct dot = ggml::host().cpu_traits(kernel.type)->vec_dot;
    // A band of rows stays in the cache while every token passes over it.
    for (int band = 0; band < product.rows; band += kRowMultiple) {
        const int end = std::min(band + kRowMultiple, product.rows);
        for (int token = 0; token < product.tokens; ++token) {
            float* outputs = product.outputs + token * product.output_stride;
            for (int row = band; row < end; ++row) {
                const uint8_t* weights = product.weights + row * product.row_bytes;
                dot(product.columns, outputs + row, 0, weights, 0, product.inputs[token], 0, 1);
            }
        }
    }
}

void gate(float* gate, const float* up, int count, Gating gating) {
    for (int index = 0; index < count; ++index) {
        const float value = std::min(gate[index], gating.limit);
        const float factor = std::clamp(up[index], -gating.limit, gating.limit) + gating.shift;
        gate[index] = value / (1 + std::exp(-gating.alpha * value)) * factor;
    }
}

void add_scaled(float* total, const float* values, int count, float weight) {
    for (int index = 0; index < count; ++index) total[index] += weight * values[index];
}

void sigmoid(float* values, int count) {
    for (int index = 0; index < count; ++index) values[index] = 1 / (1 + std::exp(-values[index]));
}

Table make_table(Instructions instructions) {
    Table table{};
    for (size_t index = 0; index < table.size(); ++index) {
        const auto type = ggml::Type(index);
        const ggml::CpuTraits& traits = *ggml::host().cpu_traits(type);
        const ggml::FromFloat quantize = ggml::host().cpu_traits(traits.vec_dot_type)->from_float;
        if (!traits.vec_dot || !quantize) continue;
        const ggml::TypeTraits& input = *ggml::host().type_traits(traits.vec_dot_type);
        const int block = int(input.blck_size), granule = std::max(block, 128);
        table[index] = {type,  false,    granule,           granule / block * int(input.type_size),
                        block, quantize, multiply_with_ggml};
    }
    if (const KernelSet* set = kernel_set(instructions)) set->install(table.data());
    return table;
}

}  // namespace

void copy_floats(const float* values, void* copy, int64_t count) {
    std::copy_n(values, count, static_cast<float*>(copy));
}

const Kernel* find_kernel(ggml::Type type, Instructions instructions) {
    static const auto tables = [] {
        std::array<Table, size_t(Instructions::Count)> all;
        for (size_t level = 0; level < all.size(); ++level) all[level] = make_table(Instructions(level));
        return all;
    }();
    if (size_t(type) >= size_t(ggml::Type::Count)) return nullptr;
    const Kernel& kernel = tables[size_t(instructions)][size_t(type)];
    return kernel.multiply ? &kernel : nullptr;
}

const VectorOps& vector_ops(Instructions instructions) {
    static const VectorOps portable{gate, add_scaled, nullptr, sigmoid, nullptr};
    const KernelSet* set = kernel_set(instructions);
    return set ? set->vectors : portable;
}

}  // namespace strata::cpu
