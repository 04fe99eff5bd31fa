// Weight types whose codes index a grid. Every block has 256 columns; each comment gives its bytes, in order.
//
// A strip is 16 runs of 8 columns. Each run's levels are looked up as one word (two for IQ3). A type's `strip` then
// joins them with the flags, and turns both into codes with a shuffle. A `GridInts` holds either the strip numbered
// `index`, or both of a unit's strips, with an `index` of 0: that depends on how the instruction set looks levels up.
#pragma once

#ifdef STRATA_PERMUTES
#include "cpu/x86/grid_permutes.h"
#else
#include "cpu/x86/grid_scalar.h"
#endif

namespace strata::cpu::STRATA_ISA {

// A block's scale is a half float over a power of two.
struct BlockScale {
    uint16_t half;
    float divisor;
};

template <class Layout, int Zero, int Bytes, int WordsPerRun = 1>
struct GridFormat : Format<Layout, Coding::Centered, 2 * Zero, Zero, Bytes, 2> {
    static constexpr bool kLooksUpGrid = true;
    static constexpr bool kHasByteIndices = false;  // if so, `byte_index` reads one straight from the unit
    static constexpr int kWordsPerRun = WordsPerRun;

    const uint8_t* unit;
    STRATA_INLINE explicit GridFormat(const uint8_t* bytes) : unit(bytes) {}

    // The half float that starts the block, over `divisor`.
    STRATA_INLINE BlockScale factor(float divisor) const { return {read<uint16_t>(unit), divisor}; }
};

STRATA_INLINE GridInts words(uint16_t value) { return STRATA_GRID(set1_epi16)(short(value)); }

// A product that the compiler can't turn into shifts and sums, which take longer.
STRATA_INLINE GridInts times(GridInts values, uint16_t factor) {
    GridInts factors = words(factor);
    keep_in_register(factors);
    return STRATA_GRID(mullo_epi16)(values, factors);
}

// 16 indices for each strip: a byte each from `low`, under `width` bits each from the bytes that `high` repeats.
STRATA_INLINE GridInts wide_indices(const uint8_t* low, GridInts high, int width) {
    // Word n takes the byte that holds its field, and a product moves the field to bit 8.
    alignas(32) int16_t source[16], factor[16];
    STRATA_UNROLL
    for (int n = 0; n < 16; ++n) {
        source[n] = int16_t(n * width / 8 - 0x8000);
        factor[n] = int16_t(256 >> (n * width % 8));
    }
    const GridInts fields = STRATA_GRID(shuffle_epi8)(high, in_each_strip(load32(source)));
    const GridInts mask = words(((1 << smaller(width, 3)) - 1) << 8);
    return bit_or(bytes_as_words(low), bit_and(STRATA_GRID(mullo_epi16)(fields, in_each_strip(load32(factor))), mask));
}

// For entries of eight 2-bit levels. Each nibble of `flags` has its first level's flag in bit 2, and its second's in 3.
template <int Entries>
STRATA_INLINE GridStrip flagged_strip(const Grid<Entries>& grid, GridInts levels, GridInts flags, GridFloats scales) {
    const GridInts codes = in_each_strip(twice(load16(grid.codes)));
    GridStrip strip{};
    strip.scales = scales;
    STRATA_UNROLL
    for (int k = 0; k < 2; ++k) {
        // The top bit of every nibble is clear, and so the shuffles need no mask.
        const GridInts nibbles = bit_or(bit_and(k ? STRATA_GRID(srli_epi16)(levels, 2) : levels, words(0x3333)),
                                        bit_and(k ? STRATA_GRID(srli_epi16)(flags, 1) : flags, words(0x4444)));
        strip.codes[k] = STRATA_GRID(shuffle_epi8)(codes, nibbles);
        strip.codes[k + 2] = STRATA_GRID(shuffle_epi8)(codes, STRATA_GRID(srli_epi16)(nibbles, 4));
    }
    return strip;
}

// Each word of `signs` has a bit for each column of its run.
template <int Entries>
STRATA_INLINE GridStrip signed_strip(const Grid<Entries>& grid, const GridInts* levels, GridInts signs,
                                     GridFloats scales) {
    return flagged_strip(grid, levels[0], times(signs, 0x0401), scales);
}

// The same for entries of four 3-bit levels, which leave room in each nibble for its sign.
template <int Entries>
STRATA_INLINE GridStrip signed_quads(const Grid<Entries>& grid, const GridInts* levels, GridInts signs,
                                     GridFloats scales) {
    const GridInts codes = in_each_strip(twice(load16(grid.codes)));
    GridStrip strip{};
    strip.scales = scales;
    STRATA_UNROLL
    for (int part = 0; part < 2; ++part) {
        const GridInts four = part ? STRATA_GRID(srli_epi16)(signs, 4) : bit_and(signs, words(15));
        const GridInts placed = bit_and(times(four, 0x8421), words(0x8888));
        const GridInts nibbles = bit_or(levels[part], placed);
        strip.codes[2 * part] =
            STRATA_GRID(shuffle_epi8)(codes, bit_and(STRATA_GRID(srli_epi16)(nibbles, 4), words(0x0f0f)));
        strip.codes[2 * part + 1] = STRATA_GRID(shuffle_epi8)(codes, bit_and(nibbles, words(0x0f0f)));
    }
    return strip;
}

// The seven signs at the top of each word, with an eighth that makes the number of negatives even.
STRATA_INLINE GridInts with_parity(GridInts topped) {
    const GridInts odd =
        in_each_strip(twice(_mm_setr_epi8(0, -128, -128, 0, -128, 0, 0, -128, -128, 0, 0, -128, 0, -128, -128, 0)));
    const GridInts signs = STRATA_GRID(srli_epi16)(topped, 9);
    return bit_or(signs, STRATA_GRID(shuffle_epi8)(odd, bit_xor(signs, STRATA_GRID(srli_epi16)(topped, 13))));
}

// Each pair of lanes has one group's 32 bits in its second: four fields of seven signs, under a 4-bit scale.
STRATA_INLINE GridInts group_signs(GridInts groups) {
    const GridInts sources =
        in_each_strip(twice(_mm_setr_epi8(4, 5, 4, 5, 5, 6, 6, 7, 12, 13, 12, 13, 13, 14, 14, 15)));
    return with_parity(STRATA_GRID(mullo_epi16)(STRATA_GRID(shuffle_epi8)(groups, sources),
                                                in_each_strip(_mm256_set1_epi64x(0x0010000800040200))));
}

// factor * (2 * field + 1), with each lane's field taken from `shifts` in its 32 bits.
STRATA_INLINE GridFloats odd_scales(GridInts lanes, GridInts shifts, int width, BlockScale factor) {
    const GridInts fields = bit_and(STRATA_GRID(srlv_epi32)(lanes, shifts), STRATA_GRID(set1_epi32)((1 << width) - 1));
    const GridFloats step = STRATA_GRID(set1_ps)(2 / factor.divisor), first = STRATA_GRID(set1_ps)(1 / factor.divisor);
    const GridFloats odd = STRATA_GRID(fmadd_ps)(STRATA_GRID(cvtepi32_ps)(fields), step, first);
    return STRATA_GRID(mul_ps)(odd, half_float_in_each_lane(factor.half));
}

STRATA_INLINE GridFloats group_scales(GridInts groups, BlockScale factor) {
    return odd_scales(STRATA_GRID(shuffle_epi8)(groups, in_each_strip(twice(_mm_setr_epi32(7, 7, 15, 15)))),
                      STRATA_GRID(set1_epi32)(4), 4, factor);
}

STRATA_INLINE GridFloats nibble_scales(const uint8_t* nibbles, BlockScale factor) {
    return odd_scales(repeat_own4(nibbles), in_each_strip(_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)), 4, factor);
}

// Scale (2), then per group: four indices and 32 bits of signs and scale (64).
struct IQ2_XXS : GridFormat<Runs<true>, 43, 66> {
    using GridFormat::GridFormat;
    static constexpr bool kHasByteIndices = true;
    static STRATA_INLINE const auto& grid() { return codebooks.iq2_xxs; }
    STRATA_INLINE uint8_t byte_index(int index, int n) const { return unit[2 + 32 * index + n / 4 * 8 + n % 4]; }
    STRATA_INLINE void find_indices(int index, GridInts* indices) const {
        const GridInts sources =
            in_each_strip(twice(_mm_setr_epi8(0, -1, 1, -1, 2, -1, 3, -1, 8, -1, 9, -1, 10, -1, 11, -1)));
        indices[0] = STRATA_GRID(shuffle_epi8)(strip_bytes(unit + 2 + 32 * index), sources);
    }
    STRATA_INLINE GridStrip strip(int index, const GridInts* levels) const {
        const GridInts groups = strip_bytes(unit + 2 + 32 * index);
        return signed_strip(grid(), levels, group_signs(groups), group_scales(groups, factor(8)));
    }
};

// Scale (2), seven signs over a 9-bit index per run (64), a scale nibble per 16 columns (8).
struct IQ2_XS : GridFormat<Runs<false>, 43, 74> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, GridInts* indices) const {
        indices[0] = bit_and(strip_bytes(unit + 2 + 32 * index), words(511));
    }
    static STRATA_INLINE const auto& grid() { return codebooks.iq2_xs; }
    STRATA_INLINE GridStrip strip(int index, const GridInts* levels) const {
        return signed_strip(grid(), levels, with_parity(strip_bytes(unit + 2 + 32 * index)),
                            nibble_scales(unit + 66 + 4 * index, factor(8)));
    }
};

// Scale (2), index bytes (32), signs (32), two more bits per index (8), a scale nibble per 16 columns (8).
struct IQ2_S : GridFormat<Runs<false>, 43, 82> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, GridInts* indices) const {
        indices[0] = wide_indices(unit + 2 + 16 * index, repeat_own4(unit + 66 + 4 * index), 2);
    }
    static STRATA_INLINE const auto& grid() { return codebooks.iq2_s; }
    STRATA_INLINE GridStrip strip(int index, const GridInts* levels) const {
        return signed_strip(grid(), levels, bytes_as_words(unit + 34 + 16 * index),
                            nibble_scales(unit + 74 + 4 * index, factor(8)));
    }
};

// Scale (2), an index per 4 columns (64), 32 bits of signs and scale per group (32).
struct IQ3_XXS : GridFormat<Runs<true>, 62, 98, 2> {
    using GridFormat::GridFormat;
    static constexpr bool kHasByteIndices = true;
    static STRATA_INLINE const auto& grid() { return codebooks.iq3_xxs; }
    STRATA_INLINE uint8_t byte_index(int index, int n) const { return unit[2 + 32 * index + n]; }
    STRATA_INLINE uint64_t ninth_bits() const { return 0; }
    STRATA_INLINE GridStrip strip(int index, const GridInts* levels) const {
        const GridInts groups = STRATA_GRID(slli_epi64)(lanes_as_pairs(unit + 66 + 16 * index), 32);
        return signed_quads(grid(), levels, group_signs(groups), group_scales(groups, factor(4)));
    }
};

// Scale (2), an index byte per 4 columns (64), one more bit per index (8), signs (32), a scale nibble per group (4).
struct IQ3_S : GridFormat<Runs<true>, 15, 110, 2> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, GridInts* indices) const {
        indices[0] = wide_indices(unit + 2 + 32 * index, repeat_own4(unit + 66 + 4 * index), 1);
        indices[1] = wide_indices(unit + 18 + 32 * index, repeat_own4(unit + 68 + 4 * index), 1);
    }
    static STRATA_INLINE const auto& grid() { return codebooks.iq3_s; }
    STRATA_INLINE uint64_t ninth_bits() const { return read<uint64_t>(unit + 66); }
    STRATA_INLINE GridStrip strip(int index, const GridInts* levels) const {
        const GridInts shifts = STRATA_GRID(add_epi32)(in_each_strip(_mm256_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12)),
                                                       STRATA_GRID(slli_epi32)(strip_numbers(index), 4));
        return signed_quads(grid(), levels, bytes_as_words(unit + 74 + 16 * index),
                            odd_scales(STRATA_GRID(set1_epi32)(read<int32_t>(unit + 106)), shifts, 4, factor(1)));
    }
};

}  // namespace strata::cpu::STRATA_ISA
