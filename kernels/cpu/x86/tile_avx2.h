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

template <class Type>
STRATA_INLINE __m256i step_inputs(const uint8_t* first_lane, int step) {
    return repeat4(first_lane + step / Span<Type>::kLanes * 32 + step % Span<Type>::kLanes * 4);
}

// Each row's sum of products of codes, for each token.
template <class Type, int Tokens>
STRATA_INLINE void sum_span(__m256i (*sums)[2], const Span<Type>& span, const uint8_t* const* inputs, size_t offset) {
    constexpr int kSteps = Span<Type>::kSteps;
#ifdef STRATA_DOT
    STRATA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
        STRATA_UNROLL
        for (int token = 0; token < Tokens; ++token) {
            const __m256i input = step_inputs<Type>(inputs[token] + offset, step);
            STRATA_UNROLL
            for (int side = 0; side < 2; ++side) {
                __m256i& sum = sums[token][side];
                sum = STRATA_DOT(step ? sum : _mm256_setzero_si256(), span.codes[step][side], input);
            }
        }
    }
#else
    constexpr int kDepth = smaller(Type::kDepth, kSteps);
    constexpr bool kWidenLast = kDepth == kSteps;
    STRATA_UNROLL
    for (int first = 0; first < kSteps; first += kWidenLast ? 1 : kDepth) {
        STRATA_UNROLL
        for (int token = 0; token < Tokens; ++token) {
            __m256i narrow[2] = {};
            STRATA_UNROLL
            for (int step = first; step < first + (kWidenLast ? 1 : kDepth); ++step) {
                const __m256i input = step_inputs<Type>(inputs[token] + offset, step);
                narrow[0] = _mm256_add_epi16(narrow[0], multiply_codes<Type>(span.codes[step][0], input));
                narrow[1] = _mm256_add_epi16(narrow[1], multiply_codes<Type>(span.codes[step][1], input));
            }
            STRATA_UNROLL
            for (int side = 0; side < 2; ++side) {
                __m256i& sum = sums[token][side];
                const __m256i term = kWidenLast ? narrow[side] : widen(narrow[side]);
                sum = first == 0 ? term : kWidenLast ? _mm256_add_epi16(sum, term) : _mm256_add_epi32(sum, term);
                keep_in_register(sum);  // regrouped, the sums would need more registers than there are
            }
        }
    }
    STRATA_UNROLL
    for (int n = 0; n < 2 * Tokens * kWidenLast; ++n) sums[n / 2][n % 2] = widen(sums[n / 2][n % 2]);
#endif
}

// `inputs[token] + offset` is the span's first lane in that token's strip.
template <class Type, int Tokens>
STRATA_INLINE void add_span(PanelTotals* totals, const Span<Type>& span, const uint8_t* const* inputs, size_t offset) {
    __m256i sums[Tokens][2];
    sum_span<Type, Tokens>(sums, span, inputs, offset);
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        const __m256 input_scale = _mm256_castsi256_ps(repeat4(inputs[token] + offset + offsetof(InputStrip, scales)));
        const __m256i input_sum = repeat4(inputs[token] + offset + offsetof(InputStrip, sums));
        STRATA_UNROLL
        for (int side = 0; side < 2; ++side) {
            __m256i wide = sums[token][side];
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
