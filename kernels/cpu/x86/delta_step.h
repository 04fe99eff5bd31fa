// The gated delta rule, four rows at a time.
#pragma once

#include "cpu/delta_step.h"
#include "cpu/x86/stream.h"

namespace strata::cpu::STRATA_ISA {

STRATA_INLINE __m128 four_dots(const float* rows, const float* vector, int size) {
    __m256 sums[4] = {};
    for (int column = 0; column < size; column += 8) {
        prefetch<128>(uintptr_t(rows + 4 * column) + kPrefetchDistance);
        STRATA_UNROLL
        for (int n = 0; n < 4; ++n) {
            sums[n] =
                _mm256_fmadd_ps(_mm256_loadu_ps(rows + n * size + column), _mm256_loadu_ps(vector + column), sums[n]);
        }
    }
    return four_sums(sums);
}

inline void delta_step(const DeltaStep& given) {
    const DeltaStep step = given;  // a copy, which the stores below can't be changing
    const int size = step.size;
    alignas(32) float decays[kMostDeltaSize], decayed_key[kMostDeltaSize], changes[kMostDeltaSize];
    __m256 decay = exponential(_mm256_set1_ps(*step.log_decays));
    for (int column = 0; column < size; column += 8) {
        if (step.decays_by_column) decay = exponential(_mm256_loadu_ps(step.log_decays + column));
        _mm256_store_ps(decays + column, decay);
        _mm256_store_ps(decayed_key + column, _mm256_mul_ps(decay, _mm256_loadu_ps(step.key + column)));
    }
    for (int row = 0; row < step.rows; row += 4) {
        const __m128 errors =
            _mm_sub_ps(_mm_loadu_ps(step.values + row), four_dots(step.before + row * size, decayed_key, size));
        _mm_store_ps(changes + row, _mm_mul_ps(errors, _mm_set1_ps(step.rate)));
    }
    for (int row = 0; row < step.rows; row += 4) {
        __m256 sums[4] = {}, change[4];
        STRATA_UNROLL
        for (int n = 0; n < 4; ++n) change[n] = _mm256_set1_ps(changes[row + n]);
        for (int column = 0; column < size; column += 8) {
            const __m256 key = _mm256_loadu_ps(step.key + column), query = _mm256_loadu_ps(step.query + column);
            decay = _mm256_load_ps(decays + column);
            STRATA_UNROLL
            for (int n = 0; n < 4; ++n) {
                const ptrdiff_t place = ptrdiff_t(row + n) * size + column;
                const __m256 state =
                    _mm256_fmadd_ps(key, change[n], _mm256_mul_ps(_mm256_loadu_ps(step.before + place), decay));
                _mm256_storeu_ps(step.after + place, state);
                sums[n] = _mm256_fmadd_ps(state, query, sums[n]);
            }
        }
        _mm_storeu_ps(step.outputs + row, _mm_mul_ps(four_sums(sums), _mm_set1_ps(step.scale)));
    }
}

}  // namespace strata::cpu::STRATA_ISA
