// The kernel for a few tokens: it streams the weights once, and multiplies each strip by all the tokens while it
// is still in registers.
#pragma once

#include "cpu/kernel.h"
#include "cpu/x86/strip.h"

namespace strata::cpu::STRATA_ISA {

// Past this, a panel repays the cost of filling it.
template <class Type>
constexpr int kMostStreamedTokens = kVnni                ? 10
                                    : Type::kLooksUpGrid ? 12
                                                         : 8;

constexpr size_t kPrefetchDistance = 2560;  // bytes: more than memory delivers to a core during its latency

// The address to prefetch for the weights at `offset`. Past `size`, that is in the weights that come next.
STRATA_INLINE uintptr_t prefetch_target(const Product& product, size_t offset, size_t size) {
    if (offset >= size && product.upcoming) return uintptr_t(product.upcoming) + (offset - size);
    return uintptr_t(product.weights) + offset;
}

template <int Bytes>
STRATA_INLINE void prefetch(uintptr_t address) {
    STRATA_UNROLL
    for (int line = 0; line < Bytes; line += 64)
        _mm_prefetch(reinterpret_cast<const char*>(address + line), _MM_HINT_T0);
}

// Adds each lane's 16 products to `wide`.
template <class Type>
STRATA_INLINE __m256i add_products(__m256i wide, const Strip& weights, const InputStrip& input) {
#ifdef STRATA_DOT
    STRATA_UNROLL
    for (int k = 0; k < 4; ++k) wide = STRATA_DOT(wide, weights.codes[k], input.codes[k]);
#else
    constexpr int kDepth = smaller(Type::kDepth, 4);
    STRATA_UNROLL
    for (int first = 0; first < 4; first += kDepth) {
        __m256i narrow = _mm256_setzero_si256();
        STRATA_UNROLL
        for (int k = first; k < first + kDepth; ++k) {
            narrow = _mm256_add_epi16(narrow, multiply_codes<Type>(weights.codes[k], input.codes[k]));
        }
        wide = _mm256_add_epi32(wide, widen(narrow));
    }
#endif
    return wide;
}

template <class Type>
STRATA_INLINE __m256 add_strip(__m256 total, const Strip& weights, const InputStrip& input) {
    const __m256i start = Type::kCoding == Coding::Centered ? input.sums : _mm256_setzero_si256();
    const __m256i wide = add_products<Type>(start, weights, input);
    if constexpr (Type::kCoding == Coding::Affine) {
        total = _mm256_fnmadd_ps(weights.offsets, _mm256_castsi256_ps(input.sums), total);
    }
    return _mm256_fmadd_ps(_mm256_cvtepi32_ps(wide), _mm256_mul_ps(weights.scales, input.scales), total);
}

template <class Type, int Tokens>
STRATA_INLINE void add_to_tokens(__m256* totals, const Strip& weights, const uint8_t* const* inputs, size_t offset) {
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        totals[token] =
            add_strip<Type>(totals[token], weights, *reinterpret_cast<const InputStrip*>(inputs[token] + offset));
    }
}

template <class Type, int Tokens>
STRATA_INLINE void add_unit(__m256* totals, const Type& unit, const uint8_t* const* inputs, size_t input_offset) {
    STRATA_UNROLL
    for (int index = 0; index < Type::kStrips; ++index) {
        add_to_tokens<Type, Tokens>(totals, unit.strip(index), inputs, input_offset + index * sizeof(InputStrip));
    }
}

// Memory delivers more to a core that reads in two places at once. So the rows are cut into bands, and
// one row of each band is read at a time. With an odd number of rows, two bands both have the middle one.
template <class Type, int Tokens, int Bands>
void stream_rows(const Product& product) {
    const size_t row_bytes = product.row_bytes, whole = row_bytes / Type::kBytes * Type::kBytes;
    const int band_rows = (product.rows + Bands - 1) / Bands, band_start = product.rows / Bands;
    const size_t band_bytes = band_start * row_bytes;
    const uint8_t* inputs[Tokens];
    for (int token = 0; token < Tokens; ++token) inputs[token] = product.inputs[token];

    for (int row = 0; row < band_rows; ++row) {
        const uint8_t* weights = product.weights + row * row_bytes;
        const uintptr_t ahead = prefetch_target(product, row * row_bytes + kPrefetchDistance / Bands, band_bytes);
        __m256 totals[Bands][Tokens] = {};
        size_t input_offset = 0;
        for (size_t offset = 0; offset < whole; offset += Type::kBytes) {
            STRATA_UNROLL
            for (int band = 0; band < Bands; ++band) {
                prefetch<Type::kBytes>(ahead + band * band_bytes + offset);
                add_unit<Type, Tokens>(totals[band], Type(weights + band * band_bytes + offset), inputs, input_offset);
            }
            input_offset += Type::kStrips * sizeof(InputStrip);
        }
        STRATA_UNROLL
        for (int band = 0; band < Bands; ++band) {
            if (Type::kStrips == 1 && whole < row_bytes) {
                uint8_t padding[Type::kBytes];
                const Type last(whole_unit<Type>(weights + band * band_bytes + whole, row_bytes - whole, padding));
                add_unit<Type, Tokens>(totals[band], last, inputs, input_offset);
            }
            STRATA_UNROLL
            for (int token = 0; token < Tokens; ++token) {
                product.outputs[token * product.output_stride + band * band_start + row] = sum(totals[band][token]);
            }
        }
    }
}

// Defined by whichever of grid_scalar.h and grid_permutes.h the instruction set uses.
template <class Type, int Tokens>
void stream_grid_rows(const Product& product);

template <class Type, int Tokens = 1>
void multiply_streaming(const Product& product) {
    if constexpr (Tokens < kMostStreamedTokens<Type>) {
        if (product.tokens > Tokens) return multiply_streaming<Type, Tokens + 1>(product);
    }
    constexpr int kBands = Tokens > 4 ? 1 : 2;  // with more tokens, it is arithmetic that sets the pace
    if constexpr (Type::kLooksUpGrid) {
        stream_grid_rows<Type, Tokens>(product);
    } else {
        stream_rows<Type, Tokens, kBands>(product);
    }
}

}  // namespace strata::cpu::STRATA_ISA
