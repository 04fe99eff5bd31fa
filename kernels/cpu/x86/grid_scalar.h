// Looks up a grid's levels in scalar code, a strip at a time.
//
// There are three stages, each of which reads from memory what the one before has stored: finding the indices, looking
// them up, and the type's own `strip`.
#pragma once

#include "cpu/x86/formats.h"
#include "cpu/x86/stream.h"

#define STRATA_GRID(operation) _mm256_##operation

namespace strata::cpu::STRATA_ISA {

using GridInts = __m256i;
using GridFloats = __m256;
using GridStrip = Strip;

STRATA_INLINE GridInts bit_and(GridInts left, GridInts right) { return _mm256_and_si256(left, right); }
STRATA_INLINE GridInts bit_or(GridInts left, GridInts right) { return _mm256_or_si256(left, right); }
STRATA_INLINE GridInts bit_xor(GridInts left, GridInts right) { return _mm256_xor_si256(left, right); }

STRATA_INLINE GridInts in_each_strip(__m256i same) { return same; }
STRATA_INLINE GridInts strip_bytes(const uint8_t* bytes) { return load32(bytes); }
STRATA_INLINE GridInts bytes_as_words(const uint8_t* bytes) { return _mm256_cvtepu8_epi16(load16(bytes)); }
STRATA_INLINE GridInts lanes_as_pairs(const uint8_t* bytes) { return _mm256_cvtepu32_epi64(load16(bytes)); }
STRATA_INLINE GridInts repeat_own4(const uint8_t* bytes) { return repeat4(bytes); }
STRATA_INLINE GridFloats half_float_in_each_lane(uint16_t half) { return repeat_half_float(half); }
STRATA_INLINE GridInts strip_numbers(int index) { return _mm256_set1_epi32(index); }

// What one strip's stages hand on.
template <class Type>
struct GridWork {
    GridInts indices[Type::kWordsPerRun];
    GridInts levels[Type::kWordsPerRun];

    STRATA_INLINE void find_indices(const Type& unit, int index) {
        if constexpr (!Type::kHasByteIndices) unit.find_indices(index, indices);
    }

    STRATA_INLINE size_t index_at([[maybe_unused]] const Type& unit, [[maybe_unused]] int index, int n) const {
        if constexpr (Type::kHasByteIndices) {
            return unit.byte_index(index, n);
        } else {
            return read<uint16_t>(reinterpret_cast<const uint8_t*>(indices) + 2 * n);
        }
    }

    STRATA_INLINE void look_up(const Type& unit, int index) {
        STRATA_UNROLL
        for (int first = 0; first < 16; first += 4) {
            STRATA_UNROLL
            for (int part = 0; part < Type::kWordsPerRun; ++part) {
                uint64_t four = 0;
                STRATA_UNROLL
                for (int n = 0; n < 4; ++n) {
                    const size_t entry = index_at(unit, index, (first + n) * Type::kWordsPerRun + part);
                    four |= read<uint64_t>(reinterpret_cast<const uint8_t*>(Type::grid().words + 4 * entry + 3 - n));
                }
                keep_scalar(four);
                std::memcpy(reinterpret_cast<uint16_t*>(levels + part) + first, &four, sizeof four);
            }
        }
    }
};

// The unit at `offset` in each of eight rows.
template <class Type>
STRATA_INLINE void unpack_grid_units(const uint8_t* const* rows, size_t offset, Strip (*strips)[8]) {
    const auto for_each_strip = [&](auto visit) {
        STRATA_NO_UNROLL
        for (int row = 0; row < 8; ++row) {
            const Type unit(rows[row] + offset);
            STRATA_UNROLL
            for (int n = 0; n < 2; ++n) visit(unit, n, row);
        }
    };
    GridWork<Type> work[2][8];
    for_each_strip([&](const Type& unit, int n, int row) { work[n][row].find_indices(unit, n); });
    for_each_strip([&](const Type& unit, int n, int row) { work[n][row].look_up(unit, n); });
    for_each_strip(
        [&](const Type& unit, int n, int row) { store<Type>(strips[n][row], unit.strip(n, work[n][row].levels)); });
}

// Moves each strip's work on by a row: looks up the levels of `next`, and finds the indices of `after_next`.
template <class Type>
STRATA_INLINE void advance_strip(const uint8_t* next, const uint8_t* after_next, int index, GridWork<Type>& work) {
    work.look_up(Type(next), index);
    work.find_indices(Type(after_next), index);
}

template <class Type>
STRATA_NO_INLINE void advance_row(const uint8_t* next, const uint8_t* after_next, size_t size, GridWork<Type>* work) {
    for (size_t offset = 0; offset < size; offset += Type::kBytes, work += 2) {
        STRATA_UNROLL
        for (int index = 0; index < 2; ++index)
            advance_strip<Type>(next + offset, after_next + offset, index, work[index]);
    }
}

// The stages of unpacking a grid type use different parts of the processor, and each would wait for what the one before
// has stored. So they work side by side, a row apart.
template <class Type, int Tokens>
void stream_grid_rows(const Product& product) {
    using Work = GridWork<Type>;
    static_assert(2 * sizeof(Work) <= scratch_bytes(256));
    constexpr bool kSideBySide = Tokens <= 4;  // with more, it gains too little for its code
    const size_t row_bytes = product.row_bytes;
    const auto row_at = [&](int row) { return product.weights + smaller(row, product.rows - 1) * row_bytes; };
    const uint8_t* inputs[Tokens];
    for (int token = 0; token < Tokens; ++token) inputs[token] = product.inputs[token];
    Work* const works = reinterpret_cast<Work*>(product.scratch);
    std::memset(works, 0, row_bytes / Type::kBytes * 2 * sizeof(Work));
    for (int row = 0; row < 2; ++row) advance_row<Type>(row_at(0), row_at(row), row_bytes, works);

    for (int row = 0; row < product.rows; ++row) {
        const uint8_t *weights = row_at(row), *next = row_at(row + 1), *after_next = row_at(row + 2);
        const uintptr_t ahead =
            prefetch_target(product, (row + 2) * row_bytes + kPrefetchDistance, product.rows * row_bytes);
        __m256 totals[Tokens] = {};
        Work* work = works;
        size_t input_offset = 0;
        for (size_t offset = 0; offset < row_bytes; offset += Type::kBytes) {
            prefetch<Type::kBytes>(ahead + offset);
            const Type unit(weights + offset);
            STRATA_UNROLL
            for (int index = 0; index < 2; ++index, ++work, input_offset += sizeof(InputStrip)) {
                add_to_tokens<Type, Tokens>(totals, unit.strip(index, work->levels), inputs, input_offset);
                if constexpr (kSideBySide) advance_strip<Type>(next + offset, after_next + offset, index, *work);
            }
        }
        if constexpr (!kSideBySide) advance_row<Type>(next, after_next, row_bytes, works);
        STRATA_UNROLL
        for (int token = 0; token < Tokens; ++token)
            product.outputs[token * product.output_stride + row] = sum(totals[token]);
    }
}

}  // namespace strata::cpu::STRATA_ISA
