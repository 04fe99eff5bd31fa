// The kernel for many tokens: it unpacks 16 rows once into a panel that stays in the cache, with one row per lane,
// and passes every token over it. No sum then crosses lanes, and each loaded vector serves several tokens.
#pragma once

#include "cpu/avx2/stream.h"

namespace strata::cpu::avx2 {

constexpr int kPanelRows = 16;
constexpr int kTileTokens = 4;

// The columns of a strip that share a scale, for 16 rows: one lane of the strip, or two if its layout pairs them.
template <class Type>
struct Span {
    static constexpr int kLanes = Type::Layout::kPaired ? 2 : 1;
    static constexpr int kPerStrip = 8 / kLanes;
    static constexpr int kSteps = 4 * kLanes;
    __m256i codes[kSteps][2];
    __m256i factors[Type::kCoding == Coding::Affine ? 2 : 1][2];  // scales, then offsets, as floats
};

// Stores one strip of eight rows as the `side`-th vector of its spans.
template <class Type>
STRATA_INLINE void transpose_strips(const Strip* rows, Span<Type>* spans, int side) {
    constexpr int kLanes = Span<Type>::kLanes, kStride = sizeof(Strip) / sizeof(__m256i);
    constexpr int kVectors = Type::kCoding == Coding::Affine ? 6 : 5;
    STRATA_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
        STRATA_UNROLL
        for (int half = 0; half < 2; ++half) {
            __m256i lanes[4];
            gather_lanes(reinterpret_cast<const __m256i*>(rows) + vector, kStride, half, lanes);
            STRATA_UNROLL
            for (int n = 0; n < 4; ++n) {
                const int lane = 4 * half + n;
                Span<Type>& span = spans[lane / kLanes];
                if (vector < 4) {
                    span.codes[vector * kLanes + lane % kLanes][side] = lanes[n];
                } else if (lane % kLanes == 0) {
                    span.factors[vector - 4][side] = lanes[n];
                }
            }
        }
    }
}

// Rows past the end of the matrix repeat its last row; their results are never stored.
template <class Type>
void fill_panel(const Product& product, int first_row, Span<Type>* panel) {
    const size_t row_bytes = product.row_bytes;
    for (int side = 0; side < 2; ++side) {
        Span<Type>* spans = panel;
        for (size_t offset = 0; offset < row_bytes; offset += Type::kBytes) {
            Strip strips[Type::kStrips][8];
            for (int row = 0; row < 8; ++row) {
                const uint8_t* bytes =
                    product.weights + smaller(first_row + 8 * side + row, product.rows - 1) * row_bytes + offset;
                uint8_t padding[Type::kBytes];
                const Type unit(whole_unit<Type>(bytes, row_bytes - offset, padding));
                STRATA_UNROLL
                for (int index = 0; index < Type::kStrips; ++index) strips[index][row] = unit.strip(index);
            }
            for (int index = 0; index < Type::kStrips; ++index, spans += Span<Type>::kPerStrip) {
                transpose_strips<Type>(strips[index], spans, side);
            }
        }
    }
}

// Stops the compiler from regrouping a long sum, which would need more registers than there are.
STRATA_INLINE void keep_in_register([[maybe_unused]] __m256i& value) {
#ifndef _MSC_VER
    asm("" : "+x"(value));
#endif
}

// `inputs[token] + offset` is the span's first lane in that token's strip.
template <class Type, int Tokens>
STRATA_INLINE void add_span(__m256 (*totals)[2], const Span<Type>& span, const uint8_t* const* inputs, size_t offset) {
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
            __m256 total = totals[token][side];
            if constexpr (Type::kCoding == Coding::Centered) wide = _mm256_sub_epi32(wide, input_sum);
            if constexpr (Type::kCoding == Coding::Affine) {
                total =
                    _mm256_fnmadd_ps(_mm256_castsi256_ps(span.factors[1][side]), _mm256_castsi256_ps(input_sum), total);
            }
            const __m256 scale = _mm256_mul_ps(_mm256_castsi256_ps(span.factors[0][side]), input_scale);
            totals[token][side] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(wide), scale, total);
        }
    }
}

// The part of the next panel's weights that has not been prefetched yet.
struct Lookahead {
    uintptr_t next;
    uintptr_t end;
};

template <class Type, int Tokens = kTileTokens>
void multiply_tile(const Product& product, const Span<Type>* span, int first_row, int first_token, Lookahead& ahead) {
    if constexpr (Tokens > 1) {
        if (product.tokens - first_token < Tokens) {
            return multiply_tile<Type, Tokens - 1>(product, span, first_row, first_token, ahead);
        }
    }
    const uint8_t* inputs[Tokens];
    __m256 totals[Tokens][2];
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        inputs[token] = product.inputs[first_token + token];
        totals[token][0] = totals[token][1] = _mm256_setzero_ps();
    }
    // At this pace, two or three tiles bring in the whole of the next panel.
    constexpr int kPrefetchBytes =
        (Type::kBytes / Type::kStrips * kPanelRows / Span<Type>::kPerStrip / 3 + 63) / 64 * 64;
    uintptr_t next = ahead.next;
    const size_t input_bytes = size_t(product.columns + kStripColumns - 1) / kStripColumns * sizeof(InputStrip);
    for (size_t strip = 0; strip < input_bytes; strip += sizeof(InputStrip)) {
        for (size_t offset = strip; offset < strip + 32; offset += 4 * Span<Type>::kLanes) {
            if (next < ahead.end) {
                prefetch<kPrefetchBytes>(next);
                next += kPrefetchBytes;
            }
            add_span<Type, Tokens>(totals, *span++, inputs, offset);
        }
    }
    ahead.next = next;
    const int rows = product.rows - first_row;
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        float* outputs = product.outputs + (first_token + token) * product.output_stride + first_row;
        float partial[kPanelRows], *destination = rows < kPanelRows ? partial : outputs;
        _mm256_storeu_ps(destination, totals[token][0]);
        _mm256_storeu_ps(destination + 8, totals[token][1]);
        if (rows < kPanelRows) std::memcpy(outputs, partial, rows * sizeof(float));
    }
}

template <class Type>
void multiply_panels(const Product& product) {
    static_assert(sizeof(Span<Type>) * Span<Type>::kPerStrip * 2 <= scratch_bytes(256));
    auto* panel = reinterpret_cast<Span<Type>*>(product.scratch);
    for (int row = 0; row < product.rows; row += kPanelRows) {
        fill_panel<Type>(product, row, panel);
        const uintptr_t next =
            prefetch_target(product, (row + kPanelRows) * product.row_bytes, product.rows * product.row_bytes);
        Lookahead ahead{next, next + kPanelRows * product.row_bytes};
        for (int token = 0; token < product.tokens; token += kTileTokens) {
            multiply_tile<Type>(product, panel, row, token, ahead);
        }
    }
}

}  // namespace strata::cpu::avx2
