// The one form in which every weight type meets its activations.
//
// A strip is 128 consecutive columns of a row, held as four vectors of byte codes. Its columns are shuffled so that
// a 32-bit lane, taken across all four vectors, holds 16 columns that share one scale. The four products can then
// be added up as 16-bit integers and scaled once. Each type picks the shuffle (its layout) that is cheapest to
// unpack into, and the activations, which are few, are shuffled to match.
#pragma once

#include "cpu/x86/simd.h"

namespace strata::cpu::STRATA_ISA {

constexpr int kStripColumns = 128;

struct Strip {
    __m256i codes[4];
    __m256 scales;
    __m256 offsets;  // Affine types only
};

enum class Coding {
    Signed,    // weight = scale * signed code
    Centered,  // weight = scale * (code - zero)
    Affine,    // weight = scale * code - offset
};

// 128 activations as signed bytes, with one scale per group of 32 as in ggml's Q8_0.
struct InputStrip {
    __m256i codes[4];
    __m256 scales;
    __m256i sums;  // per lane. Centered: -zero times the sum of the codes. Affine: the sum of the values, as floats.
};

// A layout turns four groups of 32 columns into a strip, and names the group that each lane draws on.

// Vector k holds columns 8k to 8k + 7 of each group.
struct Quads {
    static constexpr bool kPaired = true;  // lanes 2n and 2n + 1 are group n, and share their scale
    static constexpr int group(int lane) { return lane / 2; }
    static STRATA_INLINE void arrange(__m256i* groups) {
        const __m256i even01 = _mm256_unpacklo_epi64(groups[0], groups[1]);
        const __m256i odd01 = _mm256_unpackhi_epi64(groups[0], groups[1]);
        const __m256i even23 = _mm256_unpacklo_epi64(groups[2], groups[3]);
        const __m256i odd23 = _mm256_unpackhi_epi64(groups[2], groups[3]);
        groups[0] = _mm256_permute2x128_si256(even01, even23, 0x20);
        groups[1] = _mm256_permute2x128_si256(odd01, odd23, 0x20);
        groups[2] = _mm256_permute2x128_si256(even01, even23, 0x31);
        groups[3] = _mm256_permute2x128_si256(odd01, odd23, 0x31);
    }
};

// Lanes 0 to 3 are the first 16 columns of each group and lanes 4 to 7 the rest: for types with a scale per 16.
struct Halves {
    static constexpr bool kPaired = false;
    static constexpr int group(int lane) { return lane % 4; }
    static STRATA_INLINE void arrange(__m256i* groups) { transpose4(groups); }
};

// Lane n has columns 16n to 16n + 15, four of which go to each vector, as `order` lists them.
STRATA_INLINE void deal_columns(__m256i* groups, __m128i order) {
    const __m256i by_column = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    for (int k = 0; k < 4; ++k) groups[k] = _mm256_shuffle_epi8(groups[k], twice(order));
    transpose4(groups);
    for (int k = 0; k < 4; ++k) groups[k] = _mm256_permutevar8x32_epi32(groups[k], by_column);
}

// Byte b of vector k is column 4b + k: what a shift and a mask make of 2-bit codes.
struct Planes {
    static constexpr bool kPaired = true;
    static constexpr int group(int lane) { return lane / 2; }
    static STRATA_INLINE void arrange(__m256i* groups) {
        deal_columns(groups, _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    }
};

// Word n of each vector has two columns of the n-th run of 8, in the order that a byte of signs is easiest to spread
// in.
template <bool Paired>
struct Runs {
    static constexpr bool kPaired = Paired;
    static constexpr int group(int lane) { return lane / 2; }
    static STRATA_INLINE void arrange(__m256i* groups) {
        deal_columns(groups, _mm_setr_epi8(2, 0, 10, 8, 3, 1, 11, 9, 6, 4, 14, 12, 7, 5, 15, 13));
    }
};

// What a weight type states about itself. It derives from this, is constructed from a pointer to one unit of
// `Bytes` bytes, and has `strip(n)` for each of the unit's `Strips` strips.
template <class LayoutType, Coding CodingType, int LargestCode, int Zero, int Bytes, int Strips>
struct Format {
    using Layout = LayoutType;
    static constexpr bool kRaised = kVnni && CodingType == Coding::Signed;  // by `signed_codes`
    static constexpr Coding kCoding = kRaised ? Coding::Centered : CodingType;
    static constexpr int kZero = kRaised ? 128 : Zero;
    static constexpr int kBytes = Bytes;
    static constexpr int kStrips = Strips;
    // How many vectors' products fit in 16 bits: each holds two codes times activations of up to 127.
    static constexpr int kDepth = LargestCode <= 16 ? 8 : LargestCode <= 32 ? 4 : LargestCode <= 64 ? 2 : 1;
    static constexpr bool kLooksUpGrid = false;
};

// A vector at a time: GCC copies a whole strip in pieces of 8 and 16 bytes, which takes longer than unpacking it.
template <class Type>
STRATA_INLINE void store(Strip& place, const Strip& strip) {
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) place.codes[k] = strip.codes[k];
    place.scales = strip.scales;
    if constexpr (Type::kCoding == Coding::Affine) place.offsets = strip.offsets;
}

// A Signed type passes its bytes through this. VNNI takes unsigned weights, and has room for them raised by 128.
STRATA_INLINE __m256i signed_codes(__m256i bytes) {
    return kVnni ? _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)) : bytes;
}

// The sums of pairs of products, in 16 bits: the most that AVX2 has.
template <class Type>
STRATA_INLINE __m256i multiply_codes(__m256i weights, __m256i inputs) {
    if constexpr (Type::kCoding == Coding::Signed) {
        return _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
    } else {
        return _mm256_maddubs_epi16(weights, inputs);
    }
}

STRATA_INLINE __m256i widen(__m256i products) { return _mm256_madd_epi16(products, _mm256_set1_epi16(1)); }

// A row whose length is no multiple of a unit ends in a part of one, which is copied to `padding` and filled up.
template <class Type>
STRATA_INLINE const uint8_t* whole_unit(const uint8_t* bytes, size_t left_in_row, uint8_t* padding) {
    if (Type::kStrips > 1 || left_in_row >= Type::kBytes) return bytes;
    std::memset(padding, 0, Type::kBytes);
    return static_cast<const uint8_t*>(std::memcpy(padding, bytes, left_in_row));
}

}  // namespace strata::cpu::STRATA_ISA
