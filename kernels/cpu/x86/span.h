// A panel is 16 rows, unpacked with one row per lane. It is a run of spans.
#pragma once

#include "cpu/kernel.h"
#include "cpu/x86/grid_formats.h"

namespace strata::cpu::STRATA_ISA {

constexpr int kPanelRows = 16;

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

// One unit of each of eight rows.
template <class Type>
STRATA_INLINE void unpack_units(const uint8_t* const* rows, size_t offset, size_t row_bytes, Strip (*strips)[8]) {
    STRATA_NO_UNROLL
    for (int row = 0; row < 8; ++row) {
        uint8_t padding[Type::kBytes];
        const Type unit(whole_unit<Type>(rows[row] + offset, row_bytes - offset, padding));
        STRATA_UNROLL
        for (int n = 0; n < Type::kStrips; ++n) store<Type>(strips[n][row], unit.strip(n));
    }
}

// Rows past the end of the matrix repeat its last row; their results are never stored.
template <class Type>
void fill_panel(const Product& product, int first_row, Span<Type>* panel) {
    const size_t row_bytes = product.row_bytes;
    for (int side = 0; side < 2; ++side) {
        const uint8_t* rows[8];
        for (int row = 0; row < 8; ++row) {
            rows[row] = product.weights + smaller(first_row + 8 * side + row, product.rows - 1) * row_bytes;
        }
        Span<Type>* spans = panel;
        for (size_t offset = 0; offset < row_bytes; offset += Type::kBytes) {
            Strip strips[Type::kStrips][8];
            if constexpr (Type::kLooksUpGrid) {
                unpack_grid_units<Type>(rows, offset, strips);
            } else {
                unpack_units<Type>(rows, offset, row_bytes, strips);
            }
            for (int index = 0; index < Type::kStrips; ++index, spans += Span<Type>::kPerStrip) {
                transpose_strips<Type>(strips[index], spans, side);
            }
        }
    }
}

}  // namespace strata::cpu::STRATA_ISA
