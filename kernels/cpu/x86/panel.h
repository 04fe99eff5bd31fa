// The kernel for many tokens: it unpacks 16 rows once into a panel that stays in the cache, with one row per lane,
// and passes every token over it. No sum then crosses lanes, and each loaded vector serves several tokens.
#pragma once

#include "cpu/x86/stream.h"

#ifdef STRATA_WIDE
#include "cpu/x86/tile_avx512.h"
#else
#include "cpu/x86/tile_avx2.h"
#endif

namespace strata::cpu::STRATA_ISA {

// The part of the next panel's weights that has not been prefetched yet.
struct Lookahead {
    uintptr_t next;
    uintptr_t end;
};

template <class Type, int Tokens = kTileTokens>
void multiply_tile(const Product& product, const Span<Type>* span, int first_row, int first_token, Lookahead& ahead) {
    if constexpr (Tokens > 1) {
        if (product.tokens - first_token < Tokens) {
            return multiply_tile<Type, Tokens - 1>(product, span, first_row, first_token, ahead);
        }
    }
    const uint8_t* inputs[Tokens];
    PanelTotals totals[Tokens] = {};
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) inputs[token] = product.inputs[first_token + token];
    // At this pace, the next panel has all been asked for after about a dozen tokens.
    constexpr int kSpanBytes = Type::kBytes / Type::kStrips * kPanelRows / Span<Type>::kPerStrip;
    constexpr int kPrefetchBytes = (kSpanBytes * kTileTokens / 12 + 63) / 64 * 64;
    uintptr_t next = ahead.next;
    const size_t input_bytes = size_t(product.columns + kStripColumns - 1) / kStripColumns * sizeof(InputStrip);
    for (size_t strip = 0; strip < input_bytes; strip += sizeof(InputStrip)) {
        for (size_t offset = strip; offset < strip + 32; offset += 4 * Span<Type>::kLanes) {
            if (next < ahead.end) {
                prefetch<kPrefetchBytes>(next);
                next += kPrefetchBytes;
            }
            add_span<Type, Tokens>(totals, *span++, inputs, offset);
        }
    }
    ahead.next = next;
    const int rows = product.rows - first_row;
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        float* outputs = product.outputs + (first_token + token) * product.output_stride + first_row;
        float partial[kPanelRows], *destination = rows < kPanelRows ? partial : outputs;
        totals[token].store(destination);
        if (rows < kPanelRows) std::memcpy(outputs, partial, rows * sizeof(float));
    }
}

template <class Type>
void multiply_panels(const Product& product) {
    static_assert(sizeof(Span<Type>) * Span<Type>::kPerStrip * 2 <= scratch_bytes(256));
    auto* panel = reinterpret_cast<Span<Type>*>(product.scratch);
    for (int row = 0; row < product.rows; row += kPanelRows) {
        fill_panel<Type>(product, row, panel);
        const uintptr_t next =
            prefetch_target(product, (row + kPanelRows) * product.row_bytes, product.rows * product.row_bytes);
        Lookahead ahead{next, next + kPanelRows * product.row_bytes};
        for (int token = 0; token < product.tokens; token += kTileTokens) {
            multiply_tile<Type>(product, panel, row, token, ahead);
        }
    }
}

template <class Type>
void multiply(const Kernel&, const Product& product) {
    if (product.tokens <= kMostStreamedTokens<Type>) {
        multiply_streaming<Type>(product);
    } else {
        multiply_panels<Type>(product);
    }
}

}  // namespace strata::cpu::STRATA_ISA
