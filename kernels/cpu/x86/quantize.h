// Turns float activations into input strips.
#pragma once

#include "cpu/x86/strip.h"

namespace strata::cpu::STRATA_ISA {

STRATA_INLINE __m256i quantize_group(const float* values, float& scale) {
    __m256 parts[4], peak = _mm256_setzero_ps();
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) {
        parts[k] = _mm256_loadu_ps(values + 8 * k);
        peak = _mm256_max_ps(peak, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), parts[k]));
    }
    const float magnitude = largest(peak);
    scale = magnitude * (1 / 127.0f);
    const __m256 factor = _mm256_set1_ps(magnitude > 1e-35f ? 127 / magnitude : 0);
    __m256i words[4];
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) words[k] = _mm256_cvtps_epi32(_mm256_mul_ps(parts[k], factor));
    const __m256i bytes =
        _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

template <class Layout, Coding Kind, int Zero>
STRATA_INLINE void quantize_strip(const float* values, InputStrip& strip) {
    float scales[4];
    __m256i codes[4];
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) codes[k] = quantize_group(values + 32 * k, scales[k]);
    Layout::arrange(codes);
    const auto scale = [&scales](int lane) { return scales[Layout::group(lane)]; };
    strip.scales = _mm256_setr_ps(scale(0), scale(1), scale(2), scale(3), scale(4), scale(5), scale(6), scale(7));

    __m256i sums = _mm256_setzero_si256();
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) {
        strip.codes[k] = codes[k];
        sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes[k]));
    }
    sums = _mm256_madd_epi16(sums, _mm256_set1_epi16(Kind == Coding::Centered ? -Zero : 1));
    // The first lane of a pair carries the sum of both, so that the panel kernel can treat the pair as one.
    if constexpr (Layout::kPaired) sums = _mm256_srli_epi64(_mm256_add_epi32(sums, _mm256_slli_epi64(sums, 32)), 32);
    if constexpr (Kind == Coding::Affine) {
        sums = _mm256_castps_si256(_mm256_mul_ps(_mm256_cvtepi32_ps(sums), strip.scales));
    }
    strip.sums = sums;
}

template <class Layout, Coding Kind, int Zero>
void quantize(const float* values, void* destination, int64_t count) {
    auto* strip = static_cast<InputStrip*>(destination);
    for (; count > 0; count -= kStripColumns, values += kStripColumns) {
        float padded[kStripColumns];
        if (count < kStripColumns) {
            std::memset(padded, 0, sizeof padded);
            std::memcpy(padded, values, size_t(count) * sizeof(float));
        }
        quantize_strip<Layout, Kind, Zero>(count < kStripColumns ? padded : values, *strip++);
    }
}

}  // namespace strata::cpu::STRATA_ISA
