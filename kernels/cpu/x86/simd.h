// Small vector helpers.
//
// Code in this folder has a namespace for each instruction set, and uses no standard-library templates. The linker
// could otherwise keep the most demanding copy of a function for the whole library, and crash older processors.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#ifdef _MSC_VER
#define STRATA_INLINE __forceinline
#define STRATA_NO_INLINE __declspec(noinline)
#define STRATA_UNROLL
#define STRATA_UNROLL_TWICE
#define STRATA_NO_UNROLL
#else
#define STRATA_INLINE inline __attribute__((always_inline))
#define STRATA_NO_INLINE __attribute__((noinline))
#define STRATA_UNROLL _Pragma("GCC unroll 16")
#define STRATA_UNROLL_TWICE _Pragma("GCC unroll 2")
#define STRATA_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace strata::cpu::STRATA_ISA {

#ifdef STRATA_DOT  // VNNI's product of unsigned and signed bytes, which two instruction sets name differently
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif

template <class Value>
STRATA_INLINE Value read(const uint8_t* bytes) {
    Value value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

// Hides from the compiler how a value came about, so that it can't rearrange the arithmetic around it.
template <class Vector>
STRATA_INLINE void keep_in_register([[maybe_unused]] Vector& value) {
#ifndef _MSC_VER
    asm("" : "+v"(value));
#endif
}

// The same keeps it from gathering neighbouring values into a vector, which costs more than storing each.
STRATA_INLINE void keep_scalar([[maybe_unused]] uint64_t& value) {
#ifndef _MSC_VER
    asm("" : "+r"(value));
#endif
}

constexpr int smaller(int left, int right) { return left < right ? left : right; }

STRATA_INLINE __m128i load16(const void* bytes) { return _mm_loadu_si128(static_cast<const __m128i*>(bytes)); }
STRATA_INLINE __m256i load32(const void* bytes) { return _mm256_loadu_si256(static_cast<const __m256i*>(bytes)); }
STRATA_INLINE __m256i twice(__m128i half) { return _mm256_broadcastsi128_si256(half); }
STRATA_INLINE __m256i repeat4(const void* bytes) {
    return _mm256_set1_epi32(read<int32_t>(static_cast<const uint8_t*>(bytes)));
}
STRATA_INLINE __m256i repeat8(const uint8_t* bytes) { return _mm256_set1_epi64x(read<int64_t>(bytes)); }

STRATA_INLINE __m256i load_halves(const void* low, const void* high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(low)), load16(high), 1);
}

// Bits [shift, shift + width) of every byte.
STRATA_INLINE __m256i bits(__m256i bytes, int shift, int width) {
    const __m256i mask = _mm256_set1_epi8(char((1 << width) - 1));
    return _mm256_and_si256(shift ? _mm256_srli_epi16(bytes, shift) : bytes, mask);
}

STRATA_INLINE __m256 repeat_half_float(uint16_t value) { return _mm256_cvtph_ps(_mm_set1_epi16(short(value))); }

// Lanes 2n and 2n + 1 get lane first + n.
STRATA_INLINE __m256 pairs(__m256 values, int first) {
    const __m256i lanes = _mm256_add_epi32(_mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3), _mm256_set1_epi32(first));
    return _mm256_permutevar8x32_ps(values, lanes);
}

STRATA_INLINE float sum(__m256 values) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

STRATA_INLINE __m128 four_sums(const __m256* four) {
    const __m256 mixed = _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
    return _mm_add_ps(_mm256_castps256_ps128(mixed), _mm256_extractf128_ps(mixed, 1));
}

STRATA_INLINE float largest(__m256 values) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

// Transposes the 32-bit words of four vectors, in each 128-bit half on its own.
STRATA_INLINE void transpose4(__m256i* rows) {
    const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]), high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    const __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]), high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    rows[0] = _mm256_unpacklo_epi64(low01, low23);
    rows[1] = _mm256_unpackhi_epi64(low01, low23);
    rows[2] = _mm256_unpacklo_epi64(high01, high23);
    rows[3] = _mm256_unpackhi_epi64(high01, high23);
}

// Words [4 * half, 4 * half + 4) of eight stored vectors, `stride` apart, as four vectors with one lane per source.
STRATA_INLINE void gather_lanes(const __m256i* first, int stride, int half, __m256i* lanes) {
    STRATA_UNROLL
    for (int row = 0; row < 4; ++row) {
        const auto* low = reinterpret_cast<const __m128i*>(first + row * stride) + half;
        lanes[row] = load_halves(low, low + 8 * stride);
    }
    transpose4(lanes);
}

// e^x to about one part in 10^7: x = n ln 2 + r, with a Taylor series for e^r. Zero below -87.3, infinite above 88.4.
STRATA_INLINE __m256 exponential(__m256 x) {
    x = _mm256_max_ps(_mm256_set1_ps(-88.0f), _mm256_min_ps(_mm256_set1_ps(89.0f), x));
    const __m256i whole = _mm256_cvtps_epi32(_mm256_mul_ps(x, _mm256_set1_ps(1.44269504f)));
    const __m256 n = _mm256_cvtepi32_ps(whole);
    __m256 r = _mm256_fnmadd_ps(n, _mm256_set1_ps(0.693359375f), x);  // ln 2 in two parts, the first exact
    r = _mm256_fnmadd_ps(n, _mm256_set1_ps(-2.12194440e-4f), r);
    constexpr float kCoefficients[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    __m256 series = _mm256_set1_ps(1 / 720.0f);
    STRATA_UNROLL
    for (const float coefficient : kCoefficients) series = _mm256_fmadd_ps(series, r, _mm256_set1_ps(coefficient));
    const __m256i power = _mm256_slli_epi32(_mm256_add_epi32(whole, _mm256_set1_epi32(127)), 23);
    return _mm256_mul_ps(series, _mm256_castsi256_ps(power));
}

STRATA_INLINE __m256 logistic(__m256 x) {
    const __m256 one = _mm256_set1_ps(1);
    return _mm256_div_ps(one, _mm256_add_ps(one, exponential(_mm256_sub_ps(_mm256_setzero_ps(), x))));
}

}  // namespace strata::cpu::STRATA_ISA
