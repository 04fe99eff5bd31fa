// Included before every file of a build, this runs the AVX-VNNI kernels on any processor with AVX2.
#pragma once

#include <cpuid.h>

inline int cpuid_with_vnni(unsigned leaf, unsigned part, unsigned* a, unsigned* b, unsigned* c, unsigned* d) {
    const int found = __get_cpuid_count(leaf, part, a, b, c, d);
    if (leaf == 7 && part == 1) *a |= 1u << 4;
    return found;
}

#define __get_cpuid_count cpuid_with_vnni

#ifdef __AVXVNNI__
#include <immintrin.h>

// Each lane gains the four products of its unsigned and its signed bytes, with nothing saturated.
static inline __m256i emulated_dot(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
    const __m256i even = _mm256_madd_epi16(_mm256_and_si256(unsigned_bytes, _mm256_set1_epi16(255)),
                                           _mm256_srai_epi16(_mm256_slli_epi16(signed_bytes, 8), 8));
    const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(unsigned_bytes, 8), _mm256_srai_epi16(signed_bytes, 8));
    return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
}

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dot
#endif
