// Products with unquantized weights: routers, and the parts of a model that its quantizer left alone. The activations
// stay floats.
#pragma once

#include "cpu/kernel.h"
#include "cpu/x86/panel.h"

namespace strata::cpu::STRATA_ISA {

// A type gives the size of one weight, and widens eight.
struct F32 {
    static constexpr int kBytes = 4;
    static STRATA_INLINE __m256 widen(const uint8_t* bytes) { return _mm256_castsi256_ps(load32(bytes)); }
};

struct F16 {
    static constexpr int kBytes = 2;
    static STRATA_INLINE __m256 widen(const uint8_t* bytes) { return _mm256_cvtph_ps(load16(bytes)); }
};

struct BF16 {
    static constexpr int kBytes = 2;
    static STRATA_INLINE __m256 widen(const uint8_t* bytes) {
        const __m256i places = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7, -1, -1, 8, 9,
                                                -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
        return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice(load16(bytes)), places));
    }
};

// The `count` values that end a row, and then zeros.
template <class Type>
__m256 widen_last(const uint8_t* row, int column, int count) {
    uint8_t padded[8 * Type::kBytes] = {};
    std::memcpy(padded, row + column * Type::kBytes, size_t(count) * Type::kBytes);
    return Type::widen(padded);
}

constexpr int kFloatBands = 4;
constexpr int kMostStreamedFloats = 12;  // tokens

// One row of each band, as in stream.h. Any past the end repeat the last.
template <class Type, int Tokens>
void stream_float_rows(const Product& product, int row, int band_rows, int first_token) {
    const size_t band_bytes = band_rows * product.row_bytes;
    const uint8_t *weights[kFloatBands], *const *inputs = product.inputs + first_token;
    for (int band = 0; band < kFloatBands; ++band) {
        weights[band] = product.weights + smaller(row + band * band_rows, product.rows - 1) * product.row_bytes;
    }
    __m256 sums[Tokens][kFloatBands] = {};
    const auto add = [&](auto weight_of, auto input_of) {
        STRATA_UNROLL
        for (int band = 0; band < kFloatBands; ++band) {
            const __m256 weight = weight_of(weights[band]);
            STRATA_UNROLL
            for (int t = 0; t < Tokens; ++t)
                sums[t][band] = _mm256_fmadd_ps(input_of(inputs[t]), weight, sums[t][band]);
        }
    };
    int column = 0;
    for (; column + 8 <= product.columns; column += 8) {
        if (column % (64 / Type::kBytes) == 0) {
            const size_t offset = row * product.row_bytes + column * Type::kBytes + kPrefetchDistance / 2;
            const uintptr_t ahead = prefetch_target(product, offset, band_bytes);
            STRATA_UNROLL
            for (int band = 0; band < kFloatBands; ++band) prefetch<1>(ahead + band * band_bytes);
        }
        add([column](const uint8_t* bytes) { return Type::widen(bytes + column * Type::kBytes); },
            [column](const uint8_t* bytes) { return F32::widen(bytes + column * F32::kBytes); });
    }
    if (const int left = product.columns - column) {
        add([=](const uint8_t* bytes) { return widen_last<Type>(bytes, column, left); },
            [=](const uint8_t* bytes) { return widen_last<F32>(bytes, column, left); });
    }
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        float totals[kFloatBands], *outputs = product.outputs + (first_token + token) * product.output_stride + row;
        _mm_storeu_ps(totals, four_sums(sums[token]));
        for (int band = 0; band < kFloatBands && row + band * band_rows < product.rows; ++band) {
            outputs[band * band_rows] = totals[band];
        }
    }
}

template <class Type>
void stream_floats(const Product& product) {
    const int band_rows = (product.rows + kFloatBands - 1) / kFloatBands;
    for (int row = 0; row < band_rows; ++row) {
        int token = 0;
        for (; token + 3 <= product.tokens && token + 4 != product.tokens; token += 3) {
            stream_float_rows<Type, 3>(product, row, band_rows, token);
        }
        for (; token + 2 <= product.tokens; token += 2) stream_float_rows<Type, 2>(product, row, band_rows, token);
        if (token < product.tokens) stream_float_rows<Type, 1>(product, row, band_rows, token);
    }
}

// A panel of floats has 16 rows' weights side by side, for each of `count` columns from `first`.
struct FloatPanel {
    float* weights;
    int row, first, count;
    uintptr_t next;  // what to fetch while it is multiplied: the next panel's weights, or else itself
};

template <class Type>
void fill_float_panel(const Product& product, const FloatPanel& panel) {
    for (int side = 0; side < 2; ++side) {
        const uint8_t* rows = product.weights + (panel.row + 8 * side) * product.row_bytes + panel.first * Type::kBytes;
        for (int column = 0; column < panel.count; column += 8) {
            __m256i widened[8], lanes[8];
            STRATA_UNROLL
            for (int row = 0; row < 8; ++row) {
                widened[row] = _mm256_castps_si256(Type::widen(rows + row * product.row_bytes + column * Type::kBytes));
            }
            gather_lanes(widened, 1, 0, lanes);
            gather_lanes(widened, 1, 1, lanes + 4);
            STRATA_UNROLL
            for (int n = 0; n < 8; ++n) {
                _mm256_store_ps(panel.weights + (column + n) * kPanelRows + 8 * side, _mm256_castsi256_ps(lanes[n]));
            }
        }
    }
}

// Adds to the outputs, unless the panel has the first columns.
template <int Tokens = kFloatTileTokens>
void multiply_float_tile(const Product& product, const FloatPanel& panel, int first_token) {
    if constexpr (Tokens > 1) {
        if (product.tokens - first_token < Tokens) return multiply_float_tile<Tokens - 1>(product, panel, first_token);
    }
    float* outputs = product.outputs + first_token * product.output_stride + panel.row;
    const float* inputs[Tokens];
    PanelTotals totals[Tokens];
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        inputs[token] = reinterpret_cast<const float*>(product.inputs[first_token + token]) + panel.first;
        totals[token] = panel.first ? PanelTotals::load(outputs + token * product.output_stride) : PanelTotals{};
    }
    for (ptrdiff_t column = 0; column < panel.count; column += 2) {
        prefetch<1>(panel.next + column * kPanelRows * sizeof(uint16_t));
        STRATA_UNROLL
        for (int n = 0; n < 2; ++n) {
            const PanelTotals weights = PanelTotals::load(panel.weights + (column + n) * kPanelRows);
            STRATA_UNROLL
            for (int token = 0; token < Tokens; ++token) totals[token].add(weights, inputs[token][column + n]);
        }
    }
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) totals[token].store(outputs + token * product.output_stride);
}

template <class Type>
void multiply_floats(const Kernel&, const Product& product) {
    constexpr int kMostColumns = 2048;           // a panel stays in the second-level cache
    constexpr int kMostTokensBoundByReads = 48;  // with more, fetching ahead only crowds the panel out of the cache
    const bool repays = product.tokens > kMostStreamedFloats && product.columns % 8 == 0;
    const int whole = repays ? product.rows / kPanelRows * kPanelRows : 0;
    const int step = smaller(kMostColumns, int(scratch_bytes(product.columns) / sizeof(PanelTotals)));
    for (int row = 0; row < whole; row += kPanelRows) {
        for (int first = 0; first < product.columns; first += step) {
            const int count = smaller(step, product.columns - first);
            const uintptr_t next_rows = uintptr_t(product.weights) + (row + kPanelRows) * product.row_bytes;
            const uintptr_t next = product.tokens <= kMostTokensBoundByReads ? next_rows : uintptr_t(product.scratch);
            const FloatPanel panel{reinterpret_cast<float*>(product.scratch), row, first, count, next};
            fill_float_panel<Type>(product, panel);
            for (int token = 0; token < product.tokens; token += kFloatTileTokens) {
                multiply_float_tile(product, panel, token);
            }
        }
    }
    Product rest = product;
    rest.weights += whole * product.row_bytes;
    rest.rows -= whole;
    rest.outputs += whole;
    stream_floats<Type>(rest);
}

}  // namespace strata::cpu::STRATA_ISA
