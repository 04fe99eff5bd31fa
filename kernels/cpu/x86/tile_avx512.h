// Multiplies one span of a panel by a tile of tokens, with all 16 rows in one vector.
#pragma once

#include <cstddef>

#include "cpu/x86/span.h"

namespace strata::cpu::STRATA_ISA {

constexpr int kTileTokens = 8;
constexpr int kFloatTileTokens = 8;

struct PanelTotals {
    __m512 all;
    static STRATA_INLINE PanelTotals load(const float* rows) { return {_mm512_loadu_ps(rows)}; }
    STRATA_INLINE void add(const PanelTotals& weights, float input) {
        all = _mm512_fmadd_ps(weights.all, _mm512_set1_ps(input), all);
    }
    STRATA_INLINE void store(float* rows) const { _mm512_storeu_ps(rows, all); }
};

// `inputs[token] + offset` is the span's first lane in that token's strip.
template <class Type, int Tokens>
STRATA_INLINE void add_span(PanelTotals* totals, const Span<Type>& span, const uint8_t* const* inputs, size_t offset) {
    constexpr int kLanes = Span<Type>::kLanes;
    const auto word = [&](int token, size_t place) {
        return _mm512_set1_epi32(read<int32_t>(inputs[token] + offset + place));
    };
    __m512i sums[Tokens];
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        sums[token] =
            Type::kCoding == Coding::Centered ? word(token, offsetof(InputStrip, sums)) : _mm512_setzero_si512();
    }
    STRATA_UNROLL
    for (int step = 0; step < Span<Type>::kSteps; ++step) {
        const __m512i codes = _mm512_loadu_si512(span.codes[step]);
        STRATA_UNROLL
        for (int token = 0; token < Tokens; ++token) {
            sums[token] = _mm512_dpbusd_epi32(sums[token], codes, word(token, step / kLanes * 32 + step % kLanes * 4));
        }
    }
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        __m512 total = totals[token].all;
        if constexpr (Type::kCoding == Coding::Affine) {
            const __m512 input_sum = _mm512_castsi512_ps(word(token, offsetof(InputStrip, sums)));
            total = _mm512_fnmadd_ps(_mm512_loadu_ps(span.factors[1]), input_sum, total);
        }
        const __m512 input_scale = _mm512_castsi512_ps(word(token, offsetof(InputStrip, scales)));
        const __m512 scale = _mm512_mul_ps(_mm512_loadu_ps(span.factors[0]), input_scale);
        // With a mask, because GCC 12 warns falsely about the plain conversion.
        totals[token].all = _mm512_fmadd_ps(_mm512_maskz_cvtepi32_ps(0xffff, sums[token]), scale, total);
    }
}

}  // namespace strata::cpu::STRATA_ISA
