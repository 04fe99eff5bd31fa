// Defines what kernels.h declares, for the instruction set that STRATA_ISA names.
#pragma once

#include "cpu/x86/attention.h"
#include "cpu/x86/delta_step.h"
#include "cpu/x86/floats.h"
#include "cpu/x86/formats.h"
#include "cpu/x86/grid_formats.h"
#include "cpu/x86/iq1_formats.h"
#include "cpu/x86/kernels.h"
#include "cpu/x86/panel.h"
#include "cpu/x86/quantize.h"
#include "cpu/x86/stream.h"

namespace strata::cpu::STRATA_ISA {

Codebooks codebooks;

namespace {

template <class Type>
void install(Kernel* table, ggml::Type type) {
    const ggml::FromFloat prepare = quantize<typename Type::Layout, Type::kCoding, Type::kZero>;
    table[size_t(type)] = {type, true, kStripColumns, sizeof(InputStrip), kStripColumns, prepare, multiply<Type>};
}

template <class Type>
void install_floats(Kernel* table, ggml::Type type) {
    table[size_t(type)] = {type, true,        kStripColumns,        kStripColumns * sizeof(float),
                           1,    copy_floats, multiply_floats<Type>};
}

// Applies `update(left, right)` to `count` floats, eight at a time, and stores the results in `left`.
template <class Update>
STRATA_INLINE void update_all(float* left, const float* right, int count, Update update) {
    int index = 0;
    for (; index + 8 <= count; index += 8) {
        _mm256_storeu_ps(left + index, update(_mm256_loadu_ps(left + index), _mm256_loadu_ps(right + index)));
    }
    if (index == count) return;
    const __m256i mask =
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count - index), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    const __m256 last = update(_mm256_maskload_ps(left + index, mask), _mm256_maskload_ps(right + index, mask));
    _mm256_maskstore_ps(left + index, mask, last);
}

void gate(float* gates, const float* ups, int count, Gating gating) {
    const __m256 high = _mm256_set1_ps(gating.limit), low = _mm256_set1_ps(-gating.limit);
    update_all(gates, ups, count, [=](__m256 gate, __m256 up) {
        gate = _mm256_min_ps(high, gate);
        up = _mm256_add_ps(_mm256_max_ps(low, _mm256_min_ps(high, up)), _mm256_set1_ps(gating.shift));
        const __m256 decay = exponential(_mm256_mul_ps(gate, _mm256_set1_ps(-gating.alpha)));
        return _mm256_mul_ps(_mm256_div_ps(gate, _mm256_add_ps(decay, _mm256_set1_ps(1))), up);
    });
}

void add_scaled(float* totals, const float* values, int count, float weight) {
    update_all(totals, values, count,
               [=](__m256 total, __m256 value) { return _mm256_fmadd_ps(value, _mm256_set1_ps(weight), total); });
}

void sigmoid(float* values, int count) {
    update_all(values, values, count, [](__m256 value, __m256) { return logistic(value); });
}

void install_kernels(Kernel* table) {
    read_codebooks(codebooks);
    install_floats<F32>(table, ggml::Type::F32);
    install_floats<F16>(table, ggml::Type::F16);
    install_floats<BF16>(table, ggml::Type::BF16);
    install<Q2_0>(table, ggml::Type::Q2_0);
    install<Q4_0>(table, ggml::Type::Q4_0);
    install<Q5_0>(table, ggml::Type::Q5_0);
    install<Q8_0>(table, ggml::Type::Q8_0);
    install<Q2_K>(table, ggml::Type::Q2_K);
    install<Q3_K>(table, ggml::Type::Q3_K);
    install<Q4_K>(table, ggml::Type::Q4_K);
    install<Q5_K>(table, ggml::Type::Q5_K);
    install<Q6_K>(table, ggml::Type::Q6_K);
    install<MXFP4>(table, ggml::Type::MXFP4);
    install<IQ4_NL>(table, ggml::Type::IQ4_NL);
    install<IQ4_XS>(table, ggml::Type::IQ4_XS);
    install<IQ3_S>(table, ggml::Type::IQ3_S);
    install<IQ3_XXS>(table, ggml::Type::IQ3_XXS);
    install<IQ2_S>(table, ggml::Type::IQ2_S);
    install<IQ2_XS>(table, ggml::Type::IQ2_XS);
    install<IQ2_XXS>(table, ggml::Type::IQ2_XXS);
    install<IQ1_M>(table, ggml::Type::IQ1_M);
    install<IQ1_S>(table, ggml::Type::IQ1_S);
}

}  // namespace

const KernelSet kKernelSet{install_kernels, {gate, add_scaled, &lanes::kAttentionKernels, sigmoid, delta_step}};

}  // namespace strata::cpu::STRATA_ISA
