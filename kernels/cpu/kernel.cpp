// Chooses kernels for this processor. The portable ones lean on ggml's dot products.
#include "cpu/kernel.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ggml/host.h"

#ifdef STRATA_X86
#include "cpu/x86/kernels.h"
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif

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

Table make_table([[maybe_unused]] Instructions instructions) {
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
#ifdef STRATA_X86
    if (instructions == Instructions::Avx2) avx2::install_kernels(table.data());
    if (instructions == Instructions::Avx512) avx512::install_kernels(table.data());
#endif
    return table;
}

Instructions detect_instructions() {
#ifdef STRATA_X86
    constexpr unsigned kFmaAndF16c = 1u << 12 | 1u << 29;
#ifdef _MSC_VER
    constexpr unsigned kAvx512Parts = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    const unsigned features = basic[2];
    const uint64_t saved_registers = features >> 27 & 1 ? _xgetbv(0) : 0;
    const bool avx2 = (saved_registers & 6) == 6 && (extended[1] >> 5 & 1);
    const bool avx512 =
        (saved_registers & 0xe0) == 0xe0 && (extended[1] & kAvx512Parts) == kAvx512Parts && (extended[2] >> 11 & 1);
#else
    unsigned unused, features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    const bool avx2 = __builtin_cpu_supports("avx2");
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
    if (avx2 && (features & kFmaAndF16c) == kFmaAndF16c) return avx512 ? Instructions::Avx512 : Instructions::Avx2;
#endif
    return Instructions::Portable;
}

}  // namespace

void copy_floats(const float* values, void* copy, int64_t count) {
    std::copy_n(values, count, static_cast<float*>(copy));
}

Instructions best_instructions() {
    static const Instructions best = detect_instructions();
    return best;
}

const char* describe(Instructions instructions) {
    return std::array{"ggml's dot products", "AVX2 kernels", "AVX-512 kernels"}[size_t(instructions)];
}

const Kernel* find_kernel(ggml::Type type, Instructions instructions) {
    const auto table = [](Instructions wanted) { return make_table(std::min(wanted, best_instructions())); };
    static const Table tables[] = {table(Instructions::Portable), table(Instructions::Avx2),
                                   table(Instructions::Avx512)};
    if (size_t(type) >= size_t(ggml::Type::Count)) return nullptr;
    const Kernel& kernel = tables[size_t(instructions)][size_t(type)];
    return kernel.multiply ? &kernel : nullptr;
}

const VectorOps& vector_ops([[maybe_unused]] Instructions instructions) {
    static const VectorOps portable{gate, add_scaled, nullptr, sigmoid, nullptr};
#ifdef STRATA_X86
    if (instructions == Instructions::Avx2) return avx2::kVectorOps;
    if (instructions == Instructions::Avx512) return avx512::kVectorOps;
#endif
    return portable;
}

}  // namespace strata::cpu
