// Products with unquantized weights, which is what routers have.
#pragma once

#include "cpu/kernel.h"
#include "cpu/x86/simd.h"

namespace strata::cpu::STRATA_ISA {

// Rows `stride` apart, as in stream.h. Any past the end repeat the last.
template <int Tokens>
void multiply_float_tile(const Product& product, int first_row, int stride, int first_token) {
    const float *weights[4], *inputs[Tokens];
    for (int n = 0; n < 4; ++n) {
        const size_t row = smaller(first_row + n * stride, product.rows - 1);
        weights[n] = reinterpret_cast<const float*>(product.weights + row * product.row_bytes);
    }
    for (int token = 0; token < Tokens; ++token)
        inputs[token] = reinterpret_cast<const float*>(product.inputs[first_token + token]);
    __m256 sums[Tokens][4] = {};
    const int whole = product.columns / 8 * 8;
    for (int column = 0; column < whole; column += 8) {
        STRATA_UNROLL
        for (int n = 0; n < 4; ++n) {
            const __m256 weight = _mm256_loadu_ps(weights[n] + column);
            STRATA_UNROLL
            for (int t = 0; t < Tokens; ++t)
                sums[t][n] = _mm256_fmadd_ps(_mm256_loadu_ps(inputs[t] + column), weight, sums[t][n]);
        }
    }
    STRATA_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        float totals[4];
        _mm_storeu_ps(totals, four_sums(sums[token]));
        for (int n = 0; n < 4 && first_row + n * stride < product.rows; ++n) {
            for (int column = whole; column < product.columns; ++column)
                totals[n] += weights[n][column] * inputs[token][column];
            product.outputs[(first_token + token) * product.output_stride + first_row + n * stride] = totals[n];
        }
    }
}

inline void multiply_floats(const Kernel&, const Product& product) {
    const int stride = (product.rows + 3) / 4;
    for (int token = 0; token < product.tokens; token += 3) {
        const int tokens = smaller(3, product.tokens - token);
        const auto tile = tokens == 3   ? multiply_float_tile<3>
                          : tokens == 2 ? multiply_float_tile<2>
                                        : multiply_float_tile<1>;
        for (int row = 0; row < stride; ++row) tile(product, row, stride, token);
    }
}

}  // namespace strata::cpu::STRATA_ISA
