// Weight types whose codes index a grid. Every block has 256 columns; each comment gives its bytes, in order.
//
// A strip is 16 runs of 8 columns. Scalar code looks up each run's levels, as one word (two for IQ3). Vector code then
// joins them with the flags, and turns both into codes with a shuffle. So a strip is unpacked in three stages, each of
// which reads from memory what the one before has stored: `find_indices`, `look_up` and `strip`.
#pragma once

#include "cpu/x86/formats.h"

namespace strata::cpu::STRATA_ISA {

// What one strip's stages hand on.
template <int WordsPerRun>
struct GridWork {
    __m256i indices[WordsPerRun];
    __m256i levels[WordsPerRun];  // each has a word for each run

    template <int Entries, class Index>
    STRATA_INLINE void look_up(const Grid<Entries>& grid, Index index_of) {
        STRATA_UNROLL
        for (int first = 0; first < 16; first += 4) {
            STRATA_UNROLL
            for (int part = 0; part < WordsPerRun; ++part) {
                uint64_t four = 0;
                STRATA_UNROLL
                for (int n = 0; n < 4; ++n) {
                    const uint16_t* entry = grid.words + 4 * size_t(index_of((first + n) * WordsPerRun + part));
                    four |= read<uint64_t>(reinterpret_cast<const uint8_t*>(entry + 3 - n));
                }
                keep_scalar(four);
                std::memcpy(reinterpret_cast<uint16_t*>(levels + part) + first, &four, sizeof four);
            }
        }
    }

    template <int Entries>
    STRATA_INLINE void look_up(const Grid<Entries>& grid) {
        look_up(grid, [this](int n) { return read<uint16_t>(reinterpret_cast<const uint8_t*>(indices) + 2 * n); });
    }
};

template <class Layout, int Zero, int Bytes, int WordsPerRun = 1>
struct GridFormat : Format<Layout, Coding::Centered, 2 * Zero, Zero, Bytes, 2> {
    static constexpr bool kLooksUpGrid = true;
    using Work = GridWork<WordsPerRun>;

    const uint8_t* unit;
    STRATA_INLINE explicit GridFormat(const uint8_t* bytes) : unit(bytes) {}
    STRATA_INLINE void find_indices(int, Work&) const {}  // for a type whose indices are whole bytes

    // The half float that starts the block, over `divisor`.
    STRATA_INLINE __m256 factor(float divisor) const {
        return _mm256_mul_ps(repeat_half_float(read<uint16_t>(unit)), _mm256_set1_ps(1 / divisor));
    }
};

STRATA_INLINE __m256i words(uint16_t value) { return _mm256_set1_epi16(short(value)); }

// A product that the compiler can't turn into shifts and sums, which take longer.
STRATA_INLINE __m256i times(__m256i values, uint16_t factor) {
    __m256i factors = words(factor);
    keep_in_register(factors);
    return _mm256_mullo_epi16(values, factors);
}

STRATA_INLINE __m256i bytes_as_words(const uint8_t* bytes) { return _mm256_cvtepu8_epi16(load16(bytes)); }

// 16 indices: a byte each from `low`, under `width` bits each from `high`.
STRATA_INLINE __m256i wide_indices(const uint8_t* low, const uint8_t* high, int width) {
    // Word n takes the byte that holds its field, and a product moves the field to bit 8.
    alignas(32) int16_t source[16], factor[16];
    STRATA_UNROLL
    for (int n = 0; n < 16; ++n) {
        source[n] = int16_t(n * width / 8 - 0x8000);
        factor[n] = int16_t(256 >> (n * width % 8));
    }
    const __m256i fields = _mm256_shuffle_epi8(width > 2 ? repeat8(high) : repeat4(high), load32(source));
    const __m256i mask = words(((1 << smaller(width, 3)) - 1) << 8);
    return _mm256_or_si256(bytes_as_words(low), _mm256_and_si256(_mm256_mullo_epi16(fields, load32(factor)), mask));
}

// For entries of eight 2-bit levels. Each nibble of `flags` has its first level's flag in bit 2, and its second's in 3.
template <int Entries>
STRATA_INLINE Strip flagged_strip(const Grid<Entries>& grid, __m256i levels, __m256i flags, __m256 scales) {
    const __m256i codes = twice(load16(grid.codes));
    Strip strip{{}, scales, {}};
    STRATA_UNROLL
    for (int k = 0; k < 2; ++k) {
        // The top bit of every nibble is clear, and so the shuffles need no mask.
        const __m256i nibbles =
            _mm256_or_si256(_mm256_and_si256(k ? _mm256_srli_epi16(levels, 2) : levels, words(0x3333)),
                            _mm256_and_si256(k ? _mm256_srli_epi16(flags, 1) : flags, words(0x4444)));
        strip.codes[k] = _mm256_shuffle_epi8(codes, nibbles);
        strip.codes[k + 2] = _mm256_shuffle_epi8(codes, _mm256_srli_epi16(nibbles, 4));
    }
    return strip;
}

// Each word of `signs` has a bit for each column of its run.
template <int Entries>
STRATA_INLINE Strip signed_strip(const Grid<Entries>& grid, const __m256i (&levels)[1], __m256i signs, __m256 scales) {
    return flagged_strip(grid, levels[0], times(signs, 0x0401), scales);
}

// The same for entries of four 3-bit levels, which leave room in each nibble for its sign.
template <int Entries>
STRATA_INLINE Strip signed_strip(const Grid<Entries>& grid, const __m256i (&levels)[2], __m256i signs, __m256 scales) {
    const __m256i codes = twice(load16(grid.codes));
    Strip strip{{}, scales, {}};
    STRATA_UNROLL
    for (int part = 0; part < 2; ++part) {
        const __m256i four = part ? _mm256_srli_epi16(signs, 4) : _mm256_and_si256(signs, words(15));
        const __m256i placed = _mm256_and_si256(times(four, 0x8421), words(0x8888));
        const __m256i nibbles = _mm256_or_si256(levels[part], placed);
        strip.codes[2 * part] = _mm256_shuffle_epi8(codes, bits(nibbles, 4, 4));
        strip.codes[2 * part + 1] = _mm256_shuffle_epi8(codes, bits(nibbles, 0, 4));
    }
    return strip;
}

// The seven signs at the top of each word, with an eighth that makes the number of negatives even.
STRATA_INLINE __m256i with_parity(__m256i topped) {
    const __m256i odd = twice(_mm_setr_epi8(0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0));
    const __m256i signs = _mm256_srli_epi16(topped, 9);
    return _mm256_or_si256(signs, _mm256_shuffle_epi8(odd, _mm256_xor_si256(signs, _mm256_srli_epi16(topped, 13))));
}

// Each pair of lanes has one group's 32 bits in its second: four fields of seven signs, under a 4-bit scale.
STRATA_INLINE __m256i group_signs(__m256i groups) {
    const __m256i sources = twice(_mm_setr_epi8(4, 5, 4, 5, 5, 6, 6, 7, 12, 13, 12, 13, 13, 14, 14, 15));
    return with_parity(
        _mm256_mullo_epi16(_mm256_shuffle_epi8(groups, sources), _mm256_set1_epi64x(0x0010000800040200)));
}

// factor * (2 * field + 1), with each lane's field taken from `shifts` in its 32 bits.
STRATA_INLINE __m256 odd_scales(__m256i lanes, __m256i shifts, int width, __m256 factor) {
    const __m256i fields = _mm256_and_si256(_mm256_srlv_epi32(lanes, shifts), _mm256_set1_epi32((1 << width) - 1));
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(fields), _mm256_add_ps(factor, factor), factor);
}

STRATA_INLINE __m256 group_scales(__m256i groups, __m256 factor) {
    return odd_scales(_mm256_shuffle_epi32(groups, 0xf5), _mm256_set1_epi32(28), 4, factor);
}

STRATA_INLINE __m256 nibble_scales(const uint8_t* nibbles, __m256 factor) {
    return odd_scales(repeat4(nibbles), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28), 4, factor);
}

// Scale (2), then per group: four indices and 32 bits of signs and scale (64).
struct IQ2_XXS : GridFormat<Runs<true>, 43, 66> {
    using GridFormat::GridFormat;
    STRATA_INLINE void look_up(int index, Work& work) const {
        work.look_up(codebooks.iq2_xxs, [&](int n) { return unit[2 + 32 * index + n / 4 * 8 + n % 4]; });
    }
    STRATA_INLINE Strip strip(int index, const Work& work) const {
        const __m256i groups = load32(unit + 2 + 32 * index);
        return signed_strip(codebooks.iq2_xxs, work.levels, group_signs(groups), group_scales(groups, factor(8)));
    }
};

// Scale (2), seven signs over a 9-bit index per run (64), a scale nibble per 16 columns (8).
struct IQ2_XS : GridFormat<Runs<false>, 43, 74> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, Work& work) const {
        work.indices[0] = _mm256_and_si256(load32(unit + 2 + 32 * index), words(511));
    }
    STRATA_INLINE void look_up(int, Work& work) const { work.look_up(codebooks.iq2_xs); }
    STRATA_INLINE Strip strip(int index, const Work& work) const {
        return signed_strip(codebooks.iq2_xs, work.levels, with_parity(load32(unit + 2 + 32 * index)),
                            nibble_scales(unit + 66 + 4 * index, factor(8)));
    }
};

// Scale (2), index bytes (32), signs (32), two more bits per index (8), a scale nibble per 16 columns (8).
struct IQ2_S : GridFormat<Runs<false>, 43, 82> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, Work& work) const {
        work.indices[0] = wide_indices(unit + 2 + 16 * index, unit + 66 + 4 * index, 2);
    }
    STRATA_INLINE void look_up(int, Work& work) const { work.look_up(codebooks.iq2_s); }
    STRATA_INLINE Strip strip(int index, const Work& work) const {
        return signed_strip(codebooks.iq2_s, work.levels, bytes_as_words(unit + 34 + 16 * index),
                            nibble_scales(unit + 74 + 4 * index, factor(8)));
    }
};

// Scale (2), an index per 4 columns (64), 32 bits of signs and scale per group (32).
struct IQ3_XXS : GridFormat<Runs<true>, 62, 98, 2> {
    using GridFormat::GridFormat;
    STRATA_INLINE void look_up(int index, Work& work) const {
        work.look_up(codebooks.iq3_xxs, [&](int n) { return unit[2 + 32 * index + n]; });
    }
    STRATA_INLINE Strip strip(int index, const Work& work) const {
        const __m256i groups = _mm256_slli_epi64(_mm256_cvtepu32_epi64(load16(unit + 66 + 16 * index)), 32);
        return signed_strip(codebooks.iq3_xxs, work.levels, group_signs(groups), group_scales(groups, factor(4)));
    }
};

// Scale (2), an index byte per 4 columns (64), one more bit per index (8), signs (32), a scale nibble per group (4).
struct IQ3_S : GridFormat<Runs<true>, 15, 110, 2> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, Work& work) const {
        work.indices[0] = wide_indices(unit + 2 + 32 * index, unit + 66 + 4 * index, 1);
        work.indices[1] = wide_indices(unit + 18 + 32 * index, unit + 68 + 4 * index, 1);
    }
    STRATA_INLINE void look_up(int, Work& work) const { work.look_up(codebooks.iq3_s); }
    STRATA_INLINE Strip strip(int index, const Work& work) const {
        const __m256i shifts =
            _mm256_add_epi32(_mm256_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12), _mm256_set1_epi32(16 * index));
        return signed_strip(codebooks.iq3_s, work.levels, bytes_as_words(unit + 74 + 16 * index),
                            odd_scales(repeat4(unit + 106), shifts, 4, factor(1)));
    }
};

// Scale (2), index bytes (32), and a word per group (16): three more bits for each of its four indices, a 3-bit scale
// and the flag.
struct IQ1_S : GridFormat<Runs<true>, 9, 50> {
    using GridFormat::GridFormat;
    // For each run of a strip, its group's word.
    STRATA_INLINE __m256i groups(int index) const {
        return _mm256_shuffle_epi8(
            repeat8(unit + 34 + 8 * index),
            _mm256_setr_epi64x(0x0100010001000100, 0x0302030203020302, 0x0504050405040504, 0x0706070607060706));
    }
    STRATA_INLINE void find_indices(int index, Work& work) const {
        const __m256i at_top = _mm256_mullo_epi16(groups(index), _mm256_set1_epi64x(0x0010008004002000));
        const __m256i high = _mm256_slli_epi16(_mm256_srli_epi16(at_top, 13), 8);
        work.indices[0] = _mm256_or_si256(bytes_as_words(unit + 2 + 16 * index), high);
    }
    STRATA_INLINE void look_up(int, Work& work) const { work.look_up(codebooks.iq1); }
    STRATA_INLINE Strip strip(int index, const Work& work) const {
        const __m256i own = groups(index);
        return flagged_strip(codebooks.iq1, work.levels[0], _mm256_srai_epi16(own, 15),
                             odd_scales(own, _mm256_set1_epi32(12), 3, factor(8)));
    }
};

// Index bytes (32), a nibble per run with three more index bits and the flag (16), and four words (8) that each hold
// four 3-bit scales under a nibble of the block's scale.
struct IQ1_M : GridFormat<Runs<false>, 9, 56> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, Work& work) const {
        work.indices[0] = wide_indices(unit + 16 * index, unit + 32 + 8 * index, 4);
    }
    STRATA_INLINE void look_up(int, Work& work) const { work.look_up(codebooks.iq1); }
    STRATA_INLINE Strip strip(int index, const Work& work) const {
        const uint64_t tops = read<uint64_t>(unit + 48) >> 12 & 0x000f000f000f000f;
        const uint16_t scale = uint16_t(tops * 0x0001001001001000 >> 48);
        const __m256i pairs = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(unit + 32 + 8 * index)));
        const __m256i at_top = _mm256_or_si256(_mm256_slli_epi16(pairs, 12), _mm256_slli_epi32(pairs, 24));
        const __m256i shifts = _mm256_setr_epi32(0, 3, 6, 9, 16, 19, 22, 25);
        const __m256 eighth = _mm256_mul_ps(repeat_half_float(scale), _mm256_set1_ps(1 / 8.0f));
        return flagged_strip(codebooks.iq1, work.levels[0], _mm256_srai_epi16(at_top, 15),
                             odd_scales(repeat4(unit + 48 + 4 * index), shifts, 3, eighth));
    }
};

}  // namespace strata::cpu::STRATA_ISA
