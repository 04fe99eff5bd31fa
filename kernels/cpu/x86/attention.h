// Attention with a running softmax, a block of cells at a time. A block is widened to floats once for all queries.
#pragma once

#include "cpu/attention_tile.h"
#include "cpu/x86/simd.h"

namespace strata::cpu::STRATA_ISA {

constexpr float kNoScore = -1e30f;  // finite, so that a query which has seen no cell yet makes no NaN

// Bit n is set if any query sees cell `first + n`.
STRATA_INLINE uint32_t visible_cells(const AttentionTile& tile, int first) {
    const __m256i minus_infinity = _mm256_set1_epi16(short(0xfc00));
    __m256i low = _mm256_set1_epi16(-1), high = low;
    for (int query = 0; query < tile.queries; ++query) {
        low = _mm256_and_si256(low, _mm256_cmpeq_epi16(load32(tile.mask[query] + first), minus_infinity));
        high = _mm256_and_si256(high, _mm256_cmpeq_epi16(load32(tile.mask[query] + first + 16), minus_infinity));
    }
    return ~uint32_t(_mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xd8)));
}

STRATA_INLINE size_t row_of(const AttentionTile& tile, int cell) {
    return size_t(tile.cell_list ? tile.cell_list[cell] : cell);
}

STRATA_INLINE void widen_row(const uint8_t* halves, float* floats, int size) {
    for (int column = 0; column < size; column += 8) {
        _mm256_storeu_ps(floats + column, halves ? _mm256_cvtph_ps(load16(halves + 2 * column)) : _mm256_setzero_ps());
    }
}

// One head's rows are far apart, which the hardware doesn't prefetch across.
STRATA_INLINE void prefetch_row(const uint8_t* row, int size) {
    for (int byte = 0; byte < 2 * size; byte += 64)
        _mm_prefetch(reinterpret_cast<const char*>(row) + byte, _MM_HINT_T1);
}

template <int Queries>
STRATA_INLINE void score_block(const AttentionTile& tile, int first, const float* keys, float (*scores)[kBlockCells]) {
    const int size = tile.key_size;
    for (int cell = 0; cell < kBlockCells; cell += 4) {
        __m256 sums[Queries][4] = {};
        for (int column = 0; column < size; column += 8) {
            STRATA_UNROLL
            for (int n = 0; n < 4; ++n) {
                const __m256 key = _mm256_loadu_ps(keys + (cell + n) * size + column);
                STRATA_UNROLL
                for (int q = 0; q < Queries; ++q)
                    sums[q][n] = _mm256_fmadd_ps(_mm256_loadu_ps(tile.query[first + q] + column), key, sums[q][n]);
            }
        }
        STRATA_UNROLL
        for (int q = 0; q < Queries; ++q) _mm_storeu_ps(scores[q] + cell, four_sums(sums[q]));
    }
}

// Turns scores into weights, and returns the factor by which all that came before must shrink.
STRATA_INLINE float update_softmax(const AttentionTile& tile, int query, int first_cell, float* scores) {
    __m256 masked[kBlockCells / 8], best = _mm256_set1_ps(tile.peaks[query]), total = _mm256_setzero_ps();
    STRATA_UNROLL
    for (int n = 0; n < kBlockCells / 8; ++n) {
        const __m256 mask = _mm256_cvtph_ps(load16(tile.mask[query] + first_cell + 8 * n));
        masked[n] = _mm256_fmadd_ps(_mm256_loadu_ps(scores + 8 * n), _mm256_set1_ps(tile.scale), mask);
        best = _mm256_max_ps(best, masked[n]);
    }
    const float peak = largest(best), drop = tile.peaks[query] - peak;
    STRATA_UNROLL
    for (int n = 0; n < kBlockCells / 8; ++n) {
        // Tiny weights become zero, or their products would be denormal, and slow.
        const __m256 below = _mm256_sub_ps(masked[n], _mm256_set1_ps(peak));
        const __m256 weights = _mm256_and_ps(exponential(below), _mm256_cmp_ps(below, _mm256_set1_ps(-60), _CMP_GT_OQ));
        _mm256_storeu_ps(scores + 8 * n, weights);
        total = _mm256_add_ps(total, weights);
    }
    const float shrink = drop == 0 ? 1 : _mm256_cvtss_f32(exponential(_mm256_set1_ps(drop)));
    tile.peaks[query] = peak;
    tile.totals[query] = tile.totals[query] * shrink + sum(total);
    return shrink;
}

template <int Queries>
void attend_block(const AttentionTile& tile, int first, int first_cell, const float* keys, const float* values) {
    float weights[Queries][kBlockCells], shrinks[Queries];
    score_block<Queries>(tile, first, keys, weights);
    STRATA_UNROLL
    for (int q = 0; q < Queries; ++q) shrinks[q] = update_softmax(tile, first + q, first_cell, weights[q]);
    const int size = tile.value_size;
    for (int column = 0; column < size; column += 32) {
        __m256 sums[Queries][4] = {};
        for (int cell = 0; cell < kBlockCells; ++cell) {
            STRATA_UNROLL
            for (int n = 0; n < 4; ++n) {
                const __m256 value = _mm256_loadu_ps(values + cell * size + column + 8 * n);
                STRATA_UNROLL
                for (int q = 0; q < Queries; ++q)
                    sums[q][n] = _mm256_fmadd_ps(_mm256_set1_ps(weights[q][cell]), value, sums[q][n]);
            }
        }
        STRATA_UNROLL
        for (int n = 0; n < 4 * Queries; ++n) {
            float* kept = tile.sums + (first + n / 4) * size + column + n % 4 * 8;
            _mm256_storeu_ps(
                kept, _mm256_fmadd_ps(_mm256_loadu_ps(kept), _mm256_set1_ps(shrinks[n / 4]), sums[n / 4][n % 4]));
        }
    }
}

inline void attend(const AttentionTile& tile) {
    for (int query = 0; query < tile.queries; ++query) tile.peaks[query] = kNoScore, tile.totals[query] = 0;
    std::memset(tile.sums, 0, size_t(tile.queries) * tile.value_size * sizeof(float));
    float *keys = tile.scratch, *values = keys + kBlockCells * tile.key_size;
    uint32_t next = tile.first_cell < tile.end_cell ? visible_cells(tile, tile.first_cell) : 0;
    for (int first = tile.first_cell; first < tile.end_cell; first += kBlockCells) {
        const uint32_t visible = next;
        next = first + kBlockCells < tile.end_cell ? visible_cells(tile, first + kBlockCells) : 0;
        if (!visible) continue;
        for (int cell = 0; cell < kBlockCells; ++cell) {
            if (next >> cell & 1) {
                const size_t row = row_of(tile, first + kBlockCells + cell);
                prefetch_row(tile.keys + row * tile.key_stride, tile.key_size);
                prefetch_row(tile.values + row * tile.value_stride, tile.value_size);
            }
            const bool seen = visible >> cell & 1;
            const size_t row = seen ? row_of(tile, first + cell) : 0;
            widen_row(seen ? tile.keys + row * tile.key_stride : nullptr, keys + cell * tile.key_size, tile.key_size);
            widen_row(seen ? tile.values + row * tile.value_stride : nullptr, values + cell * tile.value_size,
                      tile.value_size);
        }
        int query = 0;
        for (; query + 3 <= tile.queries && query + 4 != tile.queries; query += 3)
            attend_block<3>(tile, query, first, keys, values);
        for (; query + 2 <= tile.queries; query += 2) attend_block<2>(tile, query, first, keys, values);
        if (query < tile.queries) attend_block<1>(tile, query, first, keys, values);
    }
}

}  // namespace strata::cpu::STRATA_ISA
