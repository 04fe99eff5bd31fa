// The grid types with 2,048 entries. That is too many for byte permutes to repay, so they are always looked up in
// scalar code. Each comment gives the bytes of one block, in order.
#pragma once

#include "cpu/x86/grid_formats.h"

namespace strata::cpu::STRATA_ISA {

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
    STRATA_INLINE void find_indices(int index, __m256i* indices) const {
        const __m256i at_top = _mm256_mullo_epi16(groups(index), _mm256_set1_epi64x(0x0010008004002000));
        const __m256i high = _mm256_slli_epi16(_mm256_srli_epi16(at_top, 13), 8);
        indices[0] = _mm256_or_si256(bytes_as_words(unit + 2 + 16 * index), high);
    }
    static STRATA_INLINE const auto& grid() { return codebooks.iq1; }
    STRATA_INLINE Strip strip(int index, const __m256i* levels) const {
        const __m256i own = groups(index);
        return flagged_strip(grid(), levels[0], _mm256_srai_epi16(own, 15),
                             odd_scales(own, _mm256_set1_epi32(12), 3, factor(8)));
    }
};

// Index bytes (32), a nibble per run with three more index bits and the flag (16), and four words (8) that each hold
// four 3-bit scales under a nibble of the block's scale.
struct IQ1_M : GridFormat<Runs<false>, 9, 56> {
    using GridFormat::GridFormat;
    STRATA_INLINE void find_indices(int index, __m256i* indices) const {
        indices[0] = wide_indices(unit + 16 * index, repeat8(unit + 32 + 8 * index), 4);
    }
    static STRATA_INLINE const auto& grid() { return codebooks.iq1; }
    STRATA_INLINE Strip strip(int index, const __m256i* levels) const {
        const uint64_t tops = read<uint64_t>(unit + 48) >> 12 & 0x000f000f000f000f;
        const uint16_t scale = uint16_t(tops * 0x0001001001001000 >> 48);
        const __m256i pairs = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(unit + 32 + 8 * index)));
        const __m256i at_top = _mm256_or_si256(_mm256_slli_epi16(pairs, 12), _mm256_slli_epi32(pairs, 24));
        const __m256i shifts = _mm256_setr_epi32(0, 3, 6, 9, 16, 19, 22, 25);
        return flagged_strip(grid(), levels[0], _mm256_srai_epi16(at_top, 15),
                             odd_scales(repeat4(unit + 48 + 4 * index), shifts, 3, {scale, 8}));
    }
};

}  // namespace strata::cpu::STRATA_ISA
