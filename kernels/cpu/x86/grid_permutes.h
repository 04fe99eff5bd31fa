// Looks up a grid's levels with VBMI's byte permutes, 64 at a time. A vector holds both strips of a unit, and two rows
// are unpacked together.
#pragma once

#include "cpu/x86/formats.h"
#include "cpu/x86/stream.h"

#define STRATA_GRID(operation) _mm512_##operation

namespace strata::cpu::STRATA_ISA {

using GridInts = __m512i;
using GridFloats = __m512;

struct GridStrip {
    GridInts codes[4];
    GridFloats scales;
};

STRATA_INLINE GridInts join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

STRATA_INLINE GridInts bit_and(GridInts left, GridInts right) { return _mm512_and_si512(left, right); }
STRATA_INLINE GridInts bit_or(GridInts left, GridInts right) { return _mm512_or_si512(left, right); }
STRATA_INLINE GridInts bit_xor(GridInts left, GridInts right) { return _mm512_xor_si512(left, right); }

STRATA_INLINE GridInts in_each_strip(__m256i same) { return join(same, same); }
STRATA_INLINE GridInts strip_bytes(const uint8_t* bytes) { return _mm512_loadu_si512(bytes); }
STRATA_INLINE GridInts bytes_as_words(const uint8_t* bytes) { return _mm512_cvtepu8_epi16(load32(bytes)); }
STRATA_INLINE GridInts lanes_as_pairs(const uint8_t* bytes) { return _mm512_cvtepu32_epi64(load32(bytes)); }
STRATA_INLINE GridInts repeat_own4(const uint8_t* bytes) {
    return _mm512_mask_set1_epi32(_mm512_set1_epi32(read<int32_t>(bytes)), 0xff00, read<int32_t>(bytes + 4));
}
STRATA_INLINE GridFloats half_float_in_each_lane(uint16_t half) {
    return _mm512_cvtph_ps(_mm256_set1_epi16(short(half)));
}
STRATA_INLINE GridInts strip_numbers(int) { return _mm512_maskz_set1_epi32(0xff00, 1); }

// 64 words, either as the even ones and the odd ones, or as their low bytes and their high bytes.
struct WordPlanes {
    GridInts parts[2];

    // From either form to the other.
    STRATA_INLINE WordPlanes crossed() const {
        constexpr __mmask64 kOdd = 0xaaaaaaaaaaaaaaaa;
        return {{_mm512_mask_blend_epi8(kOdd, parts[0], _mm512_slli_epi16(parts[1], 8)),
                 _mm512_mask_blend_epi8(kOdd, _mm512_srli_epi16(parts[0], 8), parts[1])}};
    }
};

// A permute reads 64 entries by an index's low six bits. `upper_bits` has a mask for each of the others.
template <int Entries>
STRATA_INLINE GridInts permute_bytes(const uint8_t* table, GridInts low, const __mmask64* upper_bits) {
    if constexpr (Entries == 256) {
        const __mmask64 overrides[3] = {upper_bits[0], upper_bits[1], _kand_mask64(upper_bits[0], upper_bits[1])};
        GridInts found = _mm512_permutexvar_epi8(low, _mm512_load_si512(table));
        STRATA_UNROLL
        for (int n = 0; n < 3; ++n)
            found = _mm512_mask_permutexvar_epi8(found, overrides[n], low, _mm512_load_si512(table + 64 * (n + 1)));
        return found;
    } else {
        constexpr int kHalf = Entries / 2, kBit = 2 + kHalf / 512;
        return _mm512_mask_blend_epi8(upper_bits[kBit], permute_bytes<kHalf>(table, low, upper_bits),
                                      permute_bytes<kHalf>(table + kHalf, low, upper_bits));
    }
}

// Takes indices as low and high bytes, and gives their levels as even and odd words.
template <int Entries>
STRATA_INLINE WordPlanes look_up(const Grid<Entries>& grid, const WordPlanes& indices) {
    static_assert(Entries <= 1024);
    const GridInts low = indices.parts[0];
    __mmask64 upper_bits[4];
    STRATA_UNROLL
    for (int bit = 6; bit < 10; ++bit)
        upper_bits[bit - 6] = _mm512_movepi8_mask(_mm512_slli_epi16(indices.parts[bit / 8], 7 - bit % 8));
    return WordPlanes{{permute_bytes<Entries>(grid.planes[0], low, upper_bits),
                       permute_bytes<Entries>(grid.planes[1], low, upper_bits)}}
        .crossed();
}

// A unit of each of two rows, with its levels.
template <class Type>
struct UnitPair {
    Type units[2];
    GridInts levels[2][Type::kWordsPerRun];

    STRATA_INLINE UnitPair(const uint8_t* first, const uint8_t* second) : units{Type(first), Type(second)} {
        if constexpr (Type::kWordsPerRun == 2) {
            STRATA_UNROLL
            for (int n = 0; n < 2; ++n) {
                const WordPlanes indices{{strip_bytes(units[n].unit + 2), _mm512_movm_epi8(units[n].ninth_bits())}};
                const WordPlanes found = look_up(Type::grid(), indices);
                levels[n][0] = found.parts[0];
                levels[n][1] = found.parts[1];
            }
        } else {
            WordPlanes indices;
            units[0].find_indices(0, indices.parts);
            units[1].find_indices(0, indices.parts + 1);
            const WordPlanes found = look_up(Type::grid(), indices.crossed());
            levels[0][0] = found.parts[0];
            levels[1][0] = found.parts[1];
        }
    }

    STRATA_INLINE GridStrip strips(int n) const { return units[n].strip(0, levels[n]); }
};

// The unit at `offset` in each of eight rows.
template <class Type>
STRATA_INLINE void unpack_grid_units(const uint8_t* const* rows, size_t offset, Strip (*strips)[8]) {
    STRATA_NO_UNROLL
    for (int row = 0; row < 8; row += 2) {
        const UnitPair<Type> pair(rows[row] + offset, rows[row + 1] + offset);
        STRATA_UNROLL
        for (int n = 0; n < 2; ++n) {
            const GridStrip both = pair.strips(n);
            Strip &low = strips[0][row + n], &high = strips[1][row + n];
            STRATA_UNROLL
            for (int k = 0; k < 4; ++k) {
                low.codes[k] = _mm512_castsi512_si256(both.codes[k]);
                high.codes[k] = _mm512_extracti64x4_epi64(both.codes[k], 1);
            }
            low.scales = _mm512_castps512_ps256(both.scales);
            high.scales = _mm512_extractf32x8_ps(both.scales, 1);
        }
    }
}

// A token's two strips for a unit, side by side as the weights are.
struct InputUnit {
    GridInts codes[4], scales, sums;
};

template <int Tokens>
STRATA_INLINE const InputUnit* join_inputs(const Product& product) {
    static_assert(Tokens * sizeof(InputUnit) <= scratch_bytes(256));
    InputUnit* joined = reinterpret_cast<InputUnit*>(product.scratch);
    for (int strip = 0; strip < product.columns / kStripColumns; strip += 2) {
        for (int token = 0; token < Tokens; ++token, ++joined) {
            const InputStrip* two = reinterpret_cast<const InputStrip*>(product.inputs[token]) + strip;
            STRATA_UNROLL
            for (int k = 0; k < 4; ++k) joined->codes[k] = join(two[0].codes[k], two[1].codes[k]);
            joined->scales = join(_mm256_castps_si256(two[0].scales), _mm256_castps_si256(two[1].scales));
            joined->sums = join(two[0].sums, two[1].sums);
        }
    }
    return reinterpret_cast<const InputUnit*>(product.scratch);
}

STRATA_INLINE GridFloats add_grid_unit(GridFloats total, const GridStrip& weights, const InputUnit& input) {
    GridInts sums = input.sums;
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) sums = _mm512_dpbusd_epi32(sums, weights.codes[k], input.codes[k]);
    const GridFloats scales = _mm512_mul_ps(weights.scales, _mm512_castsi512_ps(input.scales));
    return _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums), scales, total);
}

// The two rows are from two bands, as in stream.h. A look-up is a long chain, so each starts a unit ahead of its use.
template <class Type, int Tokens>
void stream_grid_rows(const Product& product) {
    const InputUnit* const inputs = join_inputs<Tokens>(product);
    const size_t row_bytes = product.row_bytes;
    const int band_start = product.rows / 2;
    const size_t band_bytes = band_start * row_bytes;
    const int band_rows = product.rows - band_start;
    const uint8_t* const last = product.weights + band_rows * row_bytes - Type::kBytes;
    UnitPair<Type> pair(product.weights, product.weights + band_bytes);
    for (int row = 0; row < band_rows; ++row) {
        const uint8_t* weights = product.weights + row * row_bytes;
        const uintptr_t ahead = prefetch_target(product, row * row_bytes + kPrefetchDistance / 2, band_bytes);
        GridFloats totals[Tokens][2] = {};
        const InputUnit* input = inputs;
        for (size_t offset = 0; offset < row_bytes; offset += Type::kBytes) {
            prefetch<Type::kBytes>(ahead + offset);
            prefetch<Type::kBytes>(ahead + band_bytes + offset);
            const GridStrip two[2] = {pair.strips(0), pair.strips(1)};
            const uint8_t* next = weights + offset < last ? weights + offset + Type::kBytes : last;
            pair = UnitPair<Type>(next, next + band_bytes);
            STRATA_UNROLL
            for (int token = 0; token < Tokens; ++token, ++input) {
                totals[token][0] = add_grid_unit(totals[token][0], two[0], *input);
                totals[token][1] = add_grid_unit(totals[token][1], two[1], *input);
            }
        }
        STRATA_UNROLL
        for (int token = 0; token < Tokens; ++token) {
            float* outputs = product.outputs + token * product.output_stride + row;
            outputs[0] = _mm512_reduce_add_ps(totals[token][0]);
            outputs[band_start] = _mm512_reduce_add_ps(totals[token][1]);
        }
    }
}

}  // namespace strata::cpu::STRATA_ISA
