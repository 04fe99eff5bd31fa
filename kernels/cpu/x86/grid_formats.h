// Weight types whose codes index a grid of 8 (or 4) magnitudes. A strip is 16 runs of 8 columns, each with one
// byte of signs. Every block has 256 columns; each comment gives its bytes, in order.
#pragma once

#include "cpu/x86/formats.h"

namespace strata::cpu::STRATA_ISA {

template <class Layout, int LargestCode, int Zero, int Bytes>
struct GridFormat : Format<Layout, Coding::Centered, LargestCode, Zero, Bytes, 2> {
    static constexpr bool kLooksUpGrid = true;
};

// Indices worked out in a vector and read back one at a time. Loads are much cheaper than the extractions that the
// compiler would use without `volatile`.
struct Indices {
    alignas(32) uint16_t stored[16];
    STRATA_INLINE explicit Indices(__m256i words) { _mm256_store_si256(reinterpret_cast<__m256i*>(stored), words); }
    STRATA_INLINE size_t operator[](int index) const { return static_cast<const volatile uint16_t*>(stored)[index]; }
};

// 16 indices: a byte each from `low`, under `width` bits each from `high`.
STRATA_INLINE Indices wide_indices(const uint8_t* low, const uint8_t* high, int width) {
    // Word n takes the byte that holds its field, and a product moves the field to bit 8.
    alignas(32) int16_t source[16], factor[16];
    STRATA_UNROLL
    for (int n = 0; n < 16; ++n) {
        source[n] = int16_t(n * width / 8 - 0x8000);
        factor[n] = int16_t(256 >> (n * width % 8));
    }
    const __m256i fields = _mm256_shuffle_epi8(width > 2 ? repeat8(high) : repeat4(high), load32(source));
    const __m256i mask = _mm256_set1_epi16(short(((1 << smaller(width, 3)) - 1) << 8));
    const __m256i top = _mm256_and_si256(_mm256_mullo_epi16(fields, load32(factor)), mask);
    return Indices(_mm256_or_si256(_mm256_cvtepu8_epi16(load16(low)), top));
}

STRATA_INLINE __m256i join(__m256i first, __m256i second, __m256i third, __m256i fourth) {
    return _mm256_blend_epi32(_mm256_blend_epi32(first, second, 0x0c), _mm256_blend_epi32(third, fourth, 0xc0), 0xf0);
}

// zero + magnitude, or zero - magnitude where the column's bit is set in the byte of signs that it holds.
STRATA_INLINE __m256i apply_signs(__m256i magnitudes, __m256i signs, int zero) {
    const __m256i own_bit = _mm256_and_si256(signs, _mm256_set1_epi64x(int64_t(0x8040201008040201)));
    // Carries a set bit into the top of its byte, and leaves any other byte positive.
    const __m256i direction = _mm256_add_epi8(own_bit, _mm256_set1_epi64x(0x01406070787c7e7f));
    return _mm256_add_epi8(_mm256_sign_epi8(magnitudes, direction), _mm256_set1_epi8(char(zero)));
}

// `run(n)` gives run n in every quarter of a vector; `finish(values, bytes)` applies a byte per run to them.
template <class Layout, class Run, class Finish>
STRATA_INLINE Strip grid_strip(Run run, __m128i per_run, Finish finish, __m256 scales) {
    const __m256i bytes = twice(per_run);
    const auto four = [&](int first, int second, int third, int fourth) {
        return finish(join(run(first), run(second), run(third), run(fourth)),
                      spread(bytes, first, second, third, fourth));
    };
    Strip strip{{}, scales, {}};
    if constexpr (Layout::kPaired) {
        STRATA_UNROLL
        for (int k = 0; k < 4; ++k) strip.codes[k] = four(k, k + 4, k + 8, k + 12);
    } else {
        STRATA_UNROLL
        for (int k = 0; k < 2; ++k) {
            const __m256 early = _mm256_castsi256_ps(four(k, k + 4, k + 2, k + 6));
            const __m256 late = _mm256_castsi256_ps(four(k + 8, k + 12, k + 10, k + 14));
            strip.codes[2 * k] = _mm256_castps_si256(_mm256_shuffle_ps(early, late, 0x88));
            strip.codes[2 * k + 1] = _mm256_castps_si256(_mm256_shuffle_ps(early, late, 0xdd));
        }
    }
    return strip;
}

template <class Type, class Run>
STRATA_INLINE Strip signed_grid_strip(Run run, __m128i signs, __m256 scales) {
    const auto finish = [](__m256i magnitudes, __m256i bytes) { return apply_signs(magnitudes, bytes, Type::kZero); };
    return grid_strip<typename Type::Layout>(run, signs, finish, scales);
}

STRATA_INLINE __m256i run_of_two(const uint8_t* first, const uint8_t* second) {
    return _mm256_blend_epi32(repeat4(first), repeat4(second), 0xaa);
}

// Completes bytes of seven signs with an eighth that makes the number of negatives even.
STRATA_INLINE __m128i with_parity(__m128i signs) {
    const __m128i odd = _mm_setr_epi8(0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0);
    const __m128i folded = _mm_and_si128(_mm_xor_si128(signs, _mm_srli_epi16(signs, 4)), _mm_set1_epi8(15));
    return _mm_or_si128(signs, _mm_shuffle_epi8(odd, folded));
}

// Four words, one per group: four fields of seven signs under a 4-bit scale.
STRATA_INLINE __m128i word_signs(__m128i words) {
    __m128i signs = _mm_setzero_si128();
    STRATA_UNROLL
    for (int n = 0; n < 4; ++n) {
        signs = _mm_or_si128(signs, _mm_and_si128(_mm_slli_epi32(words, n), _mm_set1_epi32(0x7f << 8 * n)));
    }
    return with_parity(signs);
}

// factor * (2 * field + 1), with each lane's field taken from `shifts` in its word.
STRATA_INLINE __m256 odd_scales(__m256i words, __m256i shifts, int width, __m256 factor) {
    const __m256i fields = _mm256_and_si256(_mm256_srlv_epi32(words, shifts), _mm256_set1_epi32((1 << width) - 1));
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(fields), _mm256_add_ps(factor, factor), factor);
}

STRATA_INLINE __m256 word_scales(__m128i words, __m256 factor) {
    const __m256 paired = pairs(_mm256_castsi256_ps(_mm256_castsi128_si256(words)), 0);
    return odd_scales(_mm256_castps_si256(paired), _mm256_set1_epi32(28), 4, factor);
}

STRATA_INLINE __m256 nibble_scales(const uint8_t* nibbles, __m256 factor) {
    return odd_scales(repeat4(nibbles), _mm256_setr_epi32(0, 8, 16, 24, 4, 12, 20, 28), 4, factor);
}

// A block that starts with a half-float scale, which is in units of 1 / Divisor.
template <int Divisor>
struct Scaled {
    const uint8_t* unit;
    __m256 factor;
    STRATA_INLINE explicit Scaled(const uint8_t* bytes)
        : unit(bytes),
          factor(_mm256_mul_ps(repeat_half_float(read<uint16_t>(bytes)), _mm256_set1_ps(1.0f / Divisor))) {}
};

// Scale (2), then per group: four indices and a word of signs and scale (64).
struct IQ2_XXS : GridFormat<Quads, 86, 43, 66>, Scaled<8> {
    using Scaled::Scaled;
    STRATA_INLINE Strip strip(int index) const {
        const uint8_t* groups = unit + 2 + 32 * index;
        const __m128i words = _mm_castps_si128(
            _mm_shuffle_ps(_mm_castsi128_ps(load16(groups)), _mm_castsi128_ps(load16(groups + 16)), 0xdd));
        const auto run = [groups](int n) { return repeat8(codebooks.iq2_xxs[groups[n / 4 * 8 + n % 4]]); };
        return signed_grid_strip<IQ2_XXS>(run, word_signs(words), word_scales(words, factor));
    }
};

// Scale (2), seven signs over a 9-bit index per run (64), a scale nibble per 16 columns (8).
struct IQ2_XS : GridFormat<Halves, 86, 43, 74>, Scaled<8> {
    using Scaled::Scaled;
    STRATA_INLINE Strip strip(int index) const {
        const uint8_t* runs = unit + 2 + 32 * index;
        const __m128i signs = _mm_packus_epi16(_mm_srli_epi16(load16(runs), 9), _mm_srli_epi16(load16(runs + 16), 9));
        const auto run = [runs](int n) { return repeat8(codebooks.iq2_xs[read<uint16_t>(runs + 2 * n) & 511]); };
        return signed_grid_strip<IQ2_XS>(run, with_parity(signs), nibble_scales(unit + 66 + 4 * index, factor));
    }
};

// Scale (2), index bytes (32), signs (32), two more bits per index (8), a scale nibble per 16 columns (8).
struct IQ2_S : GridFormat<Halves, 86, 43, 82>, Scaled<8> {
    Indices indices[2];
    STRATA_INLINE explicit IQ2_S(const uint8_t* bytes)
        : Scaled(bytes), indices{wide_indices(unit + 2, unit + 66, 2), wide_indices(unit + 18, unit + 70, 2)} {}
    STRATA_INLINE Strip strip(int index) const {
        const auto run = [&](int n) { return repeat8(codebooks.iq2_s[indices[index][n]]); };
        return signed_grid_strip<IQ2_S>(run, load16(unit + 34 + 16 * index),
                                        nibble_scales(unit + 74 + 4 * index, factor));
    }
};

// Scale (2), an index per 4 columns (64), a word of signs and scale per group (32).
struct IQ3_XXS : GridFormat<Quads, 124, 62, 98>, Scaled<4> {
    using Scaled::Scaled;
    STRATA_INLINE Strip strip(int index) const {
        const uint8_t* indices = unit + 2 + 32 * index;
        const __m128i words = load16(unit + 66 + 16 * index);
        const auto run = [indices](int n) {
            return run_of_two(codebooks.iq3_xxs[indices[2 * n]], codebooks.iq3_xxs[indices[2 * n + 1]]);
        };
        return signed_grid_strip<IQ3_XXS>(run, word_signs(words), word_scales(words, factor));
    }
};

// Scale (2), an index byte per 4 columns (64), one more bit per index (8), signs (32), a scale nibble per group (4).
struct IQ3_S : GridFormat<Quads, 30, 15, 110>, Scaled<1> {
    Indices quarters[4];
    STRATA_INLINE Indices quarter(int n) const { return wide_indices(unit + 2 + 16 * n, unit + 66 + 2 * n, 1); }
    STRATA_INLINE explicit IQ3_S(const uint8_t* bytes)
        : Scaled(bytes), quarters{quarter(0), quarter(1), quarter(2), quarter(3)} {}
    STRATA_INLINE Strip strip(int index) const {
        const auto run = [&](int n) {
            const Indices& indices = quarters[2 * index + n / 8];
            return run_of_two(codebooks.iq3_s[indices[n % 8 * 2]], codebooks.iq3_s[indices[n % 8 * 2 + 1]]);
        };
        const __m256i shifts =
            _mm256_add_epi32(_mm256_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12), _mm256_set1_epi32(16 * index));
        return signed_grid_strip<IQ3_S>(run, load16(unit + 74 + 16 * index),
                                        odd_scales(repeat4(unit + 106), shifts, 4, factor));
    }
};

constexpr auto add_bytes = [](__m256i left, __m256i right) { return _mm256_add_epi8(left, right); };

// Scale (2), index bytes (32), and a word per group (16): three more bits for each of its four indices, a 3-bit scale
// and the sign of a 1/8 shift.
struct IQ1_S : GridFormat<Quads, 18, 9, 50>, Scaled<8> {
    Indices indices[2];
    STRATA_INLINE Indices half(int index) const {
        const __m256i words = _mm256_shuffle_epi8(
            repeat8(unit + 34 + 8 * index),
            _mm256_setr_epi64x(0x0100010001000100, 0x0302030203020302, 0x0504050405040504, 0x0706070607060706));
        const __m256i at_top = _mm256_mullo_epi16(words, _mm256_set1_epi64x(0x0010008004002000));
        const __m256i high = _mm256_slli_epi16(_mm256_srli_epi16(at_top, 13), 8);
        return Indices(_mm256_or_si256(_mm256_cvtepu8_epi16(load16(unit + 2 + 16 * index)), high));
    }
    STRATA_INLINE explicit IQ1_S(const uint8_t* bytes) : Scaled(bytes), indices{half(0), half(1)} {}
    STRATA_INLINE Strip strip(int index) const {
        const __m128i four = _mm_cvtsi64_si128(read<int64_t>(unit + 34 + 8 * index));
        const __m128i words = _mm_unpacklo_epi16(four, four);
        const __m128i raised = _mm_andnot_si128(_mm_srai_epi16(words, 15), _mm_set1_epi8(2));
        return grid_strip<Quads>([&](int n) { return repeat8(codebooks.iq1[indices[index][n]]); }, raised, add_bytes,
                                 odd_scales(_mm256_cvtepu16_epi32(words), _mm256_set1_epi32(12), 3, factor));
    }
};

// Index bytes (32), a nibble per run with three more index bits and the sign of a 1/8 shift (16), and four words
// (8) that each hold four 3-bit scales under a nibble of the block's scale.
struct IQ1_M : GridFormat<Halves, 18, 9, 56> {
    const uint8_t* unit;
    __m256 factor;
    Indices indices[2];
    STRATA_INLINE explicit IQ1_M(const uint8_t* bytes)
        : unit(bytes), indices{wide_indices(unit, unit + 32, 4), wide_indices(unit + 16, unit + 40, 4)} {
        const uint64_t words = read<uint64_t>(unit + 48);
        const uint64_t scale =
            (words >> 12 & 0xf) | (words >> 24 & 0xf0) | (words >> 36 & 0xf00) | (words >> 48 & 0xf000);
        factor = _mm256_mul_ps(repeat_half_float(uint16_t(scale)), _mm256_set1_ps(1 / 8.0f));
    }
    STRATA_INLINE Strip strip(int index) const {
        const uint8_t* nibbles = unit + 32 + 8 * index;
        const __m128i packed = _mm_cvtsi64_si128(read<int64_t>(nibbles));
        const __m128i flags = _mm_unpacklo_epi8(_mm_srli_epi16(packed, 2), _mm_srli_epi16(packed, 6));
        const __m128i raised = _mm_andnot_si128(flags, _mm_set1_epi8(2));
        const __m256i shifts = _mm256_setr_epi32(0, 6, 16, 22, 3, 9, 19, 25);
        return grid_strip<Halves>([&](int n) { return repeat8(codebooks.iq1[indices[index][n]]); }, raised, add_bytes,
                                  odd_scales(repeat4(unit + 48 + 4 * index), shifts, 3, factor));
    }
};

}  // namespace strata::cpu::STRATA_ISA
