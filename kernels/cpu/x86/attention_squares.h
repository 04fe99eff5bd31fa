// The KV cache as squares: 32 columns of 32 cells, for each type that it can have.
//
// Both of attention's products go through a square in 32 steps, and `at(step, n)` is the n-th vector of a step. For
// values a step is a cell. For keys it is a column, so they are transposed, while they are still narrow. No sum then
// crosses lanes. Every type widens to floats exactly.
#pragma once

#include "cpu/attention_tile.h"
#include "cpu/x86/lanes.h"

namespace strata::cpu::STRATA_ISA::lanes {

constexpr int kBandVectors = kBand / kLanes;
constexpr int kScaleBytes = 2;  // a quantized block of 32 starts with its scale, as a half float

// A square's share of what is fetched ahead: the next 32 cells, which are read in the order that they lie in memory.
// Its 32 steps cover a run of 2^shift blocks in each of a few rows.
struct Ahead {
    const uint8_t* const* rows;
    size_t offset;
    unsigned shift, block_bytes;

    STRATA_INLINE void prefetch(unsigned step) const {
        const size_t along_row = offset + (step & ((1u << shift) - 1)) * block_bytes;
        _mm_prefetch(reinterpret_cast<const char*>(uintptr_t(rows[step >> shift]) + along_row), _MM_HINT_T0);
    }
};

// Where a square is in the cache.
struct SquarePlace {
    const uint8_t* const* rows;
    size_t offset;

    STRATA_INLINE const uint8_t* row(int cell) const { return rows[cell] + offset; }
};

struct F16Values : SquarePlace {
    static constexpr int kBytes = 2 * kBand;
    explicit STRATA_INLINE F16Values(SquarePlace place) : SquarePlace(place) {}
    STRATA_INLINE Floats at(int cell, int n) const { return from_halves(row(cell) + 2 * kLanes * n); }
};

struct Q8Values : SquarePlace {
    static constexpr int kBytes = kScaleBytes + kBand;
    explicit STRATA_INLINE Q8Values(SquarePlace place) : SquarePlace(place) {}
    STRATA_INLINE Floats at(int cell, int n) const {
        return times(from_signed_bytes(row(cell) + kScaleBytes + kLanes * n), repeat_half(row(cell)));
    }
};

// Byte b has column b in its low bits and column b + 16 in its high ones, each raised by 8.
struct Q4Values : SquarePlace {
    static constexpr int kBytes = kScaleBytes + kBand / 2;
    explicit STRATA_INLINE Q4Values(SquarePlace place) : SquarePlace(place) {}
    STRATA_INLINE Floats at(int cell, int n) const {
        const Floats codes = from_nibbles(row(cell) + kScaleBytes + kLanes * n % 16, kLanes * n >= 16);
        return times(subtract(codes, repeat(8)), repeat_half(row(cell)));
    }
};

// Transposes 16 bytes of each of eight cells from `first`, and in the vectors' upper halves those of eight cells
// `apart` further on. A half then has eight cells' items of one column if items take two bytes, or else of two columns.
template <int ItemBytes>
STRATA_INLINE void transpose_cells(SquarePlace place, int first, int apart, int byte, __m256i* columns) {
    STRATA_UNROLL
    for (int n = 0; n < 8; ++n) {
        columns[n] = load_halves(place.row(first + n) + byte, place.row(first + apart + n) + byte);
    }
    STRATA_UNROLL
    for (int round = 0; round < 3; ++round) {
        __m256i mixed[8];
        STRATA_UNROLL
        for (int n = 0; n < 4; ++n) {
            const __m256i left = columns[n], right = columns[n + 4];
            mixed[2 * n] = ItemBytes == 2 ? _mm256_unpacklo_epi16(left, right) : _mm256_unpacklo_epi8(left, right);
            mixed[2 * n + 1] = ItemBytes == 2 ? _mm256_unpackhi_epi16(left, right) : _mm256_unpackhi_epi8(left, right);
        }
        STRATA_UNROLL
        for (int n = 0; n < 8; ++n) columns[n] = mixed[n];
    }
}

struct F16Keys {
    static constexpr int kBytes = F16Values::kBytes;
    __m256i halves[kBand][2];

    explicit F16Keys(SquarePlace place) {
        for (int side = 0; side < 2; ++side) {
            STRATA_NO_UNROLL
            for (int column = 0; column < kBand; column += 8) {
                __m256i columns[8];
                transpose_cells<2>(place, 16 * side, 8, 2 * column, columns);
                STRATA_UNROLL
                for (int n = 0; n < 8; ++n) halves[column + n][side] = columns[n];
            }
        }
    }

    STRATA_INLINE Floats at(int column, int n) const {
        return from_halves(reinterpret_cast<const uint8_t*>(halves[column]) + 2 * kLanes * n);
    }
};

// What the keys of both quantized types become.
struct ByteKeys {
    __m256i codes[kBand];
    Floats scales[kBandVectors];

    explicit STRATA_INLINE ByteKeys(SquarePlace place) {
        uint16_t halves[kBand];
        STRATA_UNROLL
        for (int cell = 0; cell < kBand; ++cell) halves[cell] = read<uint16_t>(place.row(cell));
        STRATA_UNROLL
        for (int n = 0; n < kBandVectors; ++n) scales[n] = from_halves(halves + kLanes * n);
    }

    // Fills 16 of `codes` from `first`, with the bytes that each block has there.
    STRATA_INLINE void transpose_bytes(SquarePlace place, int first) {
        __m256i left[8], right[8];
        transpose_cells<1>(place, 0, 16, kScaleBytes + first, left);
        transpose_cells<1>(place, 8, 16, kScaleBytes + first, right);
        STRATA_UNROLL
        for (int n = 0; n < 8; ++n) {
            codes[first + 2 * n] = _mm256_unpacklo_epi64(left[n], right[n]);
            codes[first + 2 * n + 1] = _mm256_unpackhi_epi64(left[n], right[n]);
        }
    }

    STRATA_INLINE Floats at(int column, int n) const {
        return times(from_signed_bytes(reinterpret_cast<const uint8_t*>(codes + column) + kLanes * n), scales[n]);
    }
};

struct Q8Keys : ByteKeys {
    static constexpr int kBytes = Q8Values::kBytes;

    explicit Q8Keys(SquarePlace place) : ByteKeys(place) {
        STRATA_NO_UNROLL
        for (int first = 0; first < kBand; first += 16) transpose_bytes(place, first);
    }
};

struct Q4Keys : ByteKeys {
    static constexpr int kBytes = Q4Values::kBytes;

    explicit Q4Keys(SquarePlace place) : ByteKeys(place) {
        transpose_bytes(place, 0);
        for (int column = 0; column < 16; ++column) {
            codes[column + 16] = _mm256_sub_epi8(bits(codes[column], 4, 4), _mm256_set1_epi8(8));
            codes[column] = _mm256_sub_epi8(bits(codes[column], 0, 4), _mm256_set1_epi8(8));
        }
    }
};

// Any square, widened once for many queries.
struct FloatSquare {
    Floats vectors[kBand][kBandVectors];

    template <class Square>
    explicit STRATA_INLINE FloatSquare(const Square& narrow) {
        for (int step = 0; step < kBand; ++step) {
            Floats wide[kBandVectors];
            STRATA_UNROLL
            for (int n = 0; n < kBandVectors; ++n) wide[n] = narrow.at(step, n);
            STRATA_UNROLL
            for (int n = 0; n < kBandVectors; ++n) vectors[step][n] = wide[n];
        }
    }

    STRATA_INLINE Floats at(int step, int n) const { return vectors[step][n]; }
};

}  // namespace strata::cpu::STRATA_ISA::lanes
