// Weight types whose codes are bit fields. Each comment gives the bytes of one ggml block, in order.
#pragma once

#include "cpu/codebooks.h"
#include "cpu/x86/strip.h"

namespace strata::cpu::STRATA_ISA {

extern Codebooks codebooks;

// The half-float scales that start four blocks of 32 columns.
STRATA_INLINE __m256 block_scales(const uint8_t* blocks, int stride) {
    uint64_t packed = 0;
    STRATA_UNROLL
    for (int block = 0; block < 4; ++block) packed |= uint64_t(read<uint16_t>(blocks + block * stride)) << 16 * block;
    const __m128i halves = _mm_cvtsi64_si128(int64_t(packed));
    return _mm256_cvtph_ps(_mm_unpacklo_epi16(halves, halves));
}

// Bytes 0 to 7, then bytes 8 to 15, of four places `stride` apart.
STRATA_INLINE void gather_quads(const uint8_t* first, int stride, __m256i* two) {
    const __m256i even = load_halves(first, first + 2 * stride), odd = load_halves(first + stride, first + 3 * stride);
    two[0] = _mm256_unpacklo_epi64(even, odd);
    two[1] = _mm256_unpackhi_epi64(even, odd);
}

// Four groups of 16 bytes, each with columns 0 to 15 in its low nibbles and 16 to 31 in its high ones.
STRATA_INLINE Strip nibble_strip(const uint8_t* first, int stride, __m256 scales) {
    __m256i packed[2];
    gather_quads(first, stride, packed);
    Strip strip{{}, scales, {}};
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) strip.codes[k] = bits(packed[k % 2], k / 2 * 4, 4);
    return strip;
}

// The same, with the nibbles indexing the 16 bytes in each half of `table`.
STRATA_INLINE Strip nibble_strip(const uint8_t* first, int stride, __m256 scales, __m256i table) {
    Strip strip = nibble_strip(first, stride, scales);
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) strip.codes[k] = _mm256_shuffle_epi8(table, strip.codes[k]);
    return strip;
}

// Byte n of `per_run` for each column of run n, in a vector made of four runs.
STRATA_INLINE __m256i spread(__m256i per_run, int first, int second, int third, int fourth) {
    constexpr int64_t kEachByte = 0x0101010101010101;
    return _mm256_shuffle_epi8(
        per_run, _mm256_setr_epi64x(first * kEachByte, second * kEachByte, third * kEachByte, fourth * kEachByte));
}

STRATA_INLINE __m256i iq4_table() { return signed_codes(twice(load16(codebooks.iq4))); }

// 64 columns: scale (2), 2-bit codes (16).
struct Q2_0 : Format<Planes, Coding::Centered, 3, 1, 36, 1> {
    const uint8_t* unit;
    STRATA_INLINE explicit Q2_0(const uint8_t* bytes) : unit(bytes) {}
    STRATA_INLINE Strip strip(int) const {
        const __m256i packed = load_halves(unit + 2, unit + 20);
        const __m128i both = _mm_cvtsi32_si128(int(read<uint16_t>(unit) | uint32_t(read<uint16_t>(unit + 18)) << 16));
        const __m128i scales = _mm_shuffle_epi8(both, _mm_setr_epi8(0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2, 3, 2, 3));
        Strip strip{{}, _mm256_cvtph_ps(scales), {}};
        STRATA_UNROLL
        for (int k = 0; k < 4; ++k) strip.codes[k] = bits(packed, 2 * k, 2);
        return strip;
    }
};

// 32 columns: scale (2), signed bytes (32).
struct Q8_0 : Format<Quads, Coding::Signed, 128, 0, 136, 1> {
    const uint8_t* unit;
    STRATA_INLINE explicit Q8_0(const uint8_t* bytes) : unit(bytes) {}
    STRATA_INLINE Strip strip(int) const {
        Strip strip{{}, block_scales(unit, 34), {}};
        gather_quads(unit + 2, 34, strip.codes);
        gather_quads(unit + 18, 34, strip.codes + 2);
        STRATA_UNROLL
        for (int k = 0; k < 4; ++k) strip.codes[k] = signed_codes(strip.codes[k]);
        return strip;
    }
};

// 32 columns: scale (2), nibbles (16).
struct Q4_0 : Format<Quads, Coding::Centered, 15, 8, 72, 1> {
    const uint8_t* unit;
    STRATA_INLINE explicit Q4_0(const uint8_t* bytes) : unit(bytes) {}
    STRATA_INLINE Strip strip(int) const { return nibble_strip(unit + 2, 18, block_scales(unit, 18)); }
};

// 32 columns: scale (2), fifth bits (4), nibbles (16).
struct Q5_0 : Format<Quads, Coding::Centered, 31, 16, 88, 1> {
    const uint8_t* unit;
    STRATA_INLINE explicit Q5_0(const uint8_t* bytes) : unit(bytes) {}
    STRATA_INLINE Strip strip(int) const {
        Strip strip = nibble_strip(unit + 6, 22, block_scales(unit, 22));
        __m256i heads[2];
        gather_quads(unit, 22, heads);
        const __m256i own_bits = _mm256_set1_epi64x(int64_t(0x8040201008040201));
        STRATA_UNROLL
        for (int k = 0; k < 4; ++k) {
            const __m256i own = _mm256_and_si256(spread(heads[0], 2 + k, 10 + k, 2 + k, 10 + k), own_bits);
            const __m256i fifth = _mm256_and_si256(_mm256_cmpeq_epi8(own, own_bits), _mm256_set1_epi8(16));
            strip.codes[k] = _mm256_or_si256(strip.codes[k], fifth);
        }
        return strip;
    }
};

// As Q4_0, with the nibbles indexing a table.
struct IQ4_NL : Format<Quads, Coding::Signed, 127, 0, 72, 1> {
    const uint8_t* unit;
    STRATA_INLINE explicit IQ4_NL(const uint8_t* bytes) : unit(bytes) {}
    STRATA_INLINE Strip strip(int) const { return nibble_strip(unit + 2, 18, block_scales(unit, 18), iq4_table()); }
};

// 32 columns: exponent (1), nibbles that index a table (16).
struct MXFP4 : Format<Quads, Coding::Centered, 24, 12, 68, 1> {
    const uint8_t* unit;
    STRATA_INLINE explicit MXFP4(const uint8_t* bytes) : unit(bytes) {}
    STRATA_INLINE Strip strip(int) const {
        const uint32_t packed = unit[0] | unit[17] << 8 | unit[34] << 16 | uint32_t(unit[51]) << 24;
        const __m128i bytes = _mm_cvtsi32_si128(int(packed));
        // The table holds doubled values, so the exponent drops by one. Scales under 2^-126 become zero.
        const __m128i exponents = _mm_subs_epu8(_mm_unpacklo_epi8(bytes, bytes), _mm_set1_epi8(1));
        const __m256 scales = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(exponents), 23));
        return nibble_strip(unit + 1, 17, scales, twice(load16(codebooks.mxfp4)));
    }
};

// 256 columns: scale (2), the top two bits of eight group scales (2), their low nibbles (4), nibbles (128).
struct IQ4_XS : Format<Quads, Coding::Signed, 127, 0, 136, 2> {
    const uint8_t* unit;
    __m256 scales;
    STRATA_INLINE explicit IQ4_XS(const uint8_t* bytes) : unit(bytes) {
        const __m256i low = _mm256_srlv_epi32(repeat4(unit + 4), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
        const __m256i high = _mm256_srlv_epi32(repeat4(unit), _mm256_setr_epi32(12, 14, 16, 18, 20, 22, 24, 26));
        const __m256i whole = _mm256_or_si256(_mm256_and_si256(low, _mm256_set1_epi32(0x0f)),
                                              _mm256_and_si256(high, _mm256_set1_epi32(0x30)));
        scales = _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_sub_epi32(whole, _mm256_set1_epi32(32))),
                               repeat_half_float(read<uint16_t>(unit)));
    }
    STRATA_INLINE Strip strip(int index) const {
        return nibble_strip(unit + 8 + 64 * index, 16, pairs(scales, 4 * index), iq4_table());
    }
};

// The 16 bytes that start Q4_K and Q5_K: two half floats, then a 6-bit scale and offset for each of eight groups.
struct AffineGroups {
    __m256 scales, offsets;

    STRATA_INLINE explicit AffineGroups(const uint8_t* unit) {
        const uint32_t rest = read<uint32_t>(unit + 12);
        scales = decode(read<uint32_t>(unit + 4), rest, read<uint16_t>(unit));
        offsets = decode(read<uint32_t>(unit + 8), rest >> 4, read<uint16_t>(unit + 2));
    }

    // Groups 0 to 3 are the low six bits of `first`. Groups 4 to 7 are its top two bits over the nibbles of `rest`.
    static STRATA_INLINE __m256 decode(uint32_t first, uint32_t rest, uint16_t factor) {
        const uint64_t later = (rest & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
        const __m128i bytes = _mm_cvtsi64_si128(int64_t((first & 0x3f3f3f3f) | later << 32));
        return _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes)), repeat_half_float(factor));
    }

    // Each 32 bytes of `nibbles` hold one group in their low halves and the next in their high halves.
    STRATA_INLINE Strip unpack(const uint8_t* nibbles, int index) const {
        Strip strip{{}, pairs(scales, 4 * index), pairs(offsets, 4 * index)};
        STRATA_UNROLL
        for (int half = 0; half < 2; ++half) {
            const uint8_t* first = nibbles + 64 * index + 16 * half;
            const __m256i packed = load_halves(first, first + 32), low = bits(packed, 0, 4), high = bits(packed, 4, 4);
            strip.codes[2 * half] = _mm256_unpacklo_epi64(low, high);
            strip.codes[2 * half + 1] = _mm256_unpackhi_epi64(low, high);
        }
        return strip;
    }
};

// 256 columns: groups (16), nibbles (128).
struct Q4_K : Format<Quads, Coding::Affine, 15, 0, 144, 2> {
    const uint8_t* unit;
    AffineGroups groups;
    STRATA_INLINE explicit Q4_K(const uint8_t* bytes) : unit(bytes), groups(bytes) {}
    STRATA_INLINE Strip strip(int index) const { return groups.unpack(unit + 16, index); }
};

// 256 columns: groups (16), fifth bits with bit n for group n (32), nibbles (128).
struct Q5_K : Format<Quads, Coding::Affine, 31, 0, 176, 2> {
    const uint8_t* unit;
    AffineGroups groups;
    STRATA_INLINE explicit Q5_K(const uint8_t* bytes) : unit(bytes), groups(bytes) {}
    STRATA_INLINE Strip strip(int index) const {
        Strip strip = groups.unpack(unit + 48, index);
        STRATA_UNROLL
        for (int k = 0; k < 4; ++k) {
            const __m256i all = repeat8(unit + 16 + 8 * k);
            const __m256i moved = index ? _mm256_srlv_epi64(all, _mm256_setr_epi64x(0, 1, 2, 3))
                                        : _mm256_sllv_epi64(all, _mm256_setr_epi64x(4, 3, 2, 1));
            strip.codes[k] = _mm256_or_si256(strip.codes[k], _mm256_and_si256(moved, _mm256_set1_epi8(16)));
        }
        return strip;
    }
};

// The first eight bytes, one per 16 columns, in the lane order of Halves.
STRATA_INLINE __m256 halves_scales(__m128i bytes) {
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 0, 0, 0, 0, 0, 0, 0, 0);
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_shuffle_epi8(bytes, order)));
}

// Each byte of `packed` has a field of `width` bits for each of four groups. Gives them in the order of Halves, under
// `mask`.
STRATA_INLINE void split_fields(__m256i packed, int width, int mask, __m256i* codes) {
    const __m256i words[4] = {_mm256_shuffle_epi32(packed, 0x00), _mm256_shuffle_epi32(packed, 0x55),
                              _mm256_shuffle_epi32(packed, 0xaa), _mm256_shuffle_epi32(packed, 0xff)};
    const __m256i shifts = twice(_mm_setr_epi32(0, width, 2 * width, 3 * width));
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) {
        codes[k] = _mm256_and_si256(_mm256_srlv_epi32(words[k], shifts), _mm256_set1_epi8(char(mask)));
    }
}

// 256 columns: a nibble of scale and one of offset per 16 columns (16), 2-bit codes (64), the units of both (4).
struct Q2_K : Format<Halves, Coding::Affine, 3, 0, 84, 2> {
    const uint8_t* unit;
    __m256 scale, offset;
    STRATA_INLINE explicit Q2_K(const uint8_t* bytes)
        : unit(bytes),
          scale(repeat_half_float(read<uint16_t>(bytes + 80))),
          offset(repeat_half_float(read<uint16_t>(bytes + 82))) {}
    STRATA_INLINE Strip strip(int index) const {
        const __m128i both = _mm_cvtsi64_si128(read<int64_t>(unit + 8 * index)), nibble = _mm_set1_epi8(15);
        Strip strip{{},
                    _mm256_mul_ps(scale, halves_scales(_mm_and_si128(both, nibble))),
                    _mm256_mul_ps(offset, halves_scales(_mm_and_si128(_mm_srli_epi16(both, 4), nibble)))};
        split_fields(load32(unit + 16 + 32 * index), 2, 3, strip.codes);
        return strip;
    }
};

// 256 columns: third bits with bit n for group n (32), 2-bit codes (64), the low nibbles (8) and top two bits (4) of a
// scale per 16 columns, scale (2).
struct Q3_K : Format<Halves, Coding::Centered, 7, 4, 110, 2> {
    const uint8_t* unit;
    __m256 scale;
    STRATA_INLINE explicit Q3_K(const uint8_t* bytes)
        : unit(bytes), scale(repeat_half_float(read<uint16_t>(bytes + 108))) {}
    STRATA_INLINE Strip strip(int index) const {
        const uint64_t low = read<uint64_t>(unit + 96) >> 4 * index & 0x0f0f0f0f0f0f0f0f;
        const uint64_t top = read<uint32_t>(unit + 104) >> 4 * index;
        const uint64_t whole = low | (top & 0x03030303) << 4 | (top & 0x0c0c0c0c) << 34;
        const __m128i scales = _mm_sub_epi8(_mm_cvtsi64_si128(int64_t(whole)), _mm_set1_epi8(32));
        Strip strip{{}, _mm256_mul_ps(scale, halves_scales(scales)), {}};
        __m256i third[4];
        split_fields(index ? _mm256_srli_epi16(load32(unit), 2) : _mm256_slli_epi16(load32(unit), 2), 1, 4, third);
        split_fields(load32(unit + 32 + 32 * index), 2, 3, strip.codes);
        STRATA_UNROLL
        for (int k = 0; k < 4; ++k) strip.codes[k] = _mm256_or_si256(strip.codes[k], third[k]);
        return strip;
    }
};

// 256 columns: low nibbles (128), top two bits (64), a signed scale per 16 columns (16), scale (2).
struct Q6_K : Format<Halves, Coding::Centered, 63, 32, 210, 2> {
    const uint8_t* unit;
    __m256 scale;
    STRATA_INLINE explicit Q6_K(const uint8_t* bytes)
        : unit(bytes), scale(repeat_half_float(read<uint16_t>(bytes + 208))) {}
    STRATA_INLINE Strip strip(int index) const {
        const __m128i scales = _mm_cvtsi64_si128(read<int64_t>(unit + 192 + 8 * index));
        Strip strip{{}, _mm256_mul_ps(scale, halves_scales(scales)), {}};
        const __m256i top = load32(unit + 128 + 32 * index);
        const __m256i moved[4] = {_mm256_slli_epi16(top, 4), _mm256_slli_epi16(top, 2), top, _mm256_srli_epi16(top, 2)};
        STRATA_UNROLL
        for (int group = 0; group < 4; ++group) {
            const __m256i low = bits(load32(unit + 64 * index + group % 2 * 32), group / 2 * 4, 4);
            strip.codes[group] = _mm256_or_si256(low, _mm256_and_si256(moved[group], _mm256_set1_epi8(0x30)));
        }
        Halves::arrange(strip.codes);
        return strip;
    }
};

}  // namespace strata::cpu::STRATA_ISA
