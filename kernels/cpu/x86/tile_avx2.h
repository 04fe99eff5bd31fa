// Multiplies one span of a panel by a tile of tokens, eight rows to a vector.
#pragma once

#include <cstddef>

#include "cpu/x86/span.h"

namespace strata::cpu::STRATA_ISA {

constexpr int kTileTokens = 4;
constexpr int kFloatTileTokens = 6;

struct PanelTotals {
    __m256 sides[2];
    static STRATA_INLINE PanelTotals load(const float* rows) {
        return {_mm256_loadu_ps(rows), _mm256_loadu_ps(rows + 8)};
    }
    STRATA_INLINE void add(const PanelTotals& weights, float input) {
        sides[0] = _mm256_fmadd_ps(weights.sides[0], _mm256_set1_ps(input), sides[0]);
        sides[1] = _mm256_fmadd_ps(weights.sides[1], _mm256_set1_ps(input), sides[1]);
    }
    STRATA_INLINE void store(float* rows) const {
        _mm256_storeu_ps(rows, sides[0]);
        _mm256_storeu_ps(rows + 8, sides[1]);
    }
};

// Stops the compiler from regrouping a long sum, which would need more registers than there are.
STRATA_INLINE void keep_in_register([[maybe_unused]] __m256i& value) {
#ifndef _MSC_VER
    asm("" : "+x"(value));
#endif
}

// `inputs[token] + offset` is the span's first lane in that token's strip.
template <class Type, int Tokens>
STRATA_INLINE void add_span(PanelTotals* totals, const Span<Type>& span, const uint8_t* const* inputs, size_t offset) {
    constexpr int kLanes = Span<Type>::kLanes, kSteps = Span<Type>::kSteps, kDepth = smaller(Type::kDepth, kSteps);
    constexpr bool kWidenLast = kDepth == kSteps;
    __m256i sums[Tokens][2];
    STRATA_UNROLL
    for (int first = 0; first < kSteps; first += kWidenLast ? 1 : kDepth) {
        STRATA_UNROLL
        for (int token = 0; token < Tokens; ++token) {
            __m256i narrow[2] = {};
            STRATA_UNROLL
            for (int step = first; step < first + (kWidenLast ? 1 : kDepth); ++step) {
                const __m256i input = repeat4(inputs[token] + offset + step / kLanes * 32 + step % kLanes * 4);
                narrow[0] = _mm256_add_epi16(narrow[0], multiply_codes<Type>(span.codes[step][0], input));
                narrow[1] = _mm256_add_epi16(narrow[1], multiply_codes<Type>(span.codes[step][1], input));
            }
            STRATA_UNROLL
            for (int side = 0; side < 2; ++side) {
                __m256i& sum = sums[token][side];
                const __m256i term = kWidenLast ? narrow[side] : widen(narrow[side]);
                sum = first == 0 ? term : kWidenLast ? _mm256_add_epi16(sum, term) : _mm256_add_epi32(sum, term);
                keep_in_register(sum);
            }
        }
    }
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        const __m256 input_scale = _mm256_castsi256_ps(repeat4(inputs[token] + offset + offsetof(InputStrip, scales)));
        const __m256i input_sum = repeat4(inputs[token] + offset + offsetof(InputStrip, sums));
        STRATA_UNROLL
        for (int side = 0; side < 2; ++side) {
            __m256i wide = kWidenLast ? widen(sums[token][side]) : sums[token][side];
            __m256 total = totals[token].sides[side];
            if constexpr (Type::kCoding == Coding::Centered) wide = _mm256_add_epi32(wide, input_sum);
            if constexpr (Type::kCoding == Coding::Affine) {
                total =
                    _mm256_fnmadd_ps(_mm256_castsi256_ps(span.factors[1][side]), _mm256_castsi256_ps(input_sum), total);
            }
            const __m256 scale = _mm256_mul_ps(_mm256_castsi256_ps(span.factors[0][side]), input_scale);
            totals[token].sides[side] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(wide), scale, total);
        }
    }
}

}  // namespace strata::cpu::STRATA_ISA
