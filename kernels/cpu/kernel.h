// A kernel multiplies rows of one weight type by activations that it has quantized itself.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/attention_tile.h"
#include "cpu/delta_step.h"
#include "ggml/abi.h"

namespace strata::cpu {

// outputs[token * output_stride + row] = weights[row] . inputs[token]
struct Product {
    const uint8_t* weights;
    size_t row_bytes;
    int rows;
    int columns;
    const uint8_t* const* inputs;
    int tokens;
    float* outputs;
    size_t output_stride;
    const uint8_t* upcoming;  // the weights that this thread reads next, or null; only ever prefetched
    uint8_t* scratch;         // scratch_bytes(columns), aligned to a cache line
};

struct Kernel {
    ggml::Type type;
    bool native;               // Strata's own code, as opposed to ggml's dot product
    int granule;               // a row of activations may be quantized in pieces of any multiple of this many columns
    int granule_bytes;         // the size of one such piece
    int input_block;           // a last, shorter piece is padded to a multiple of this
    ggml::FromFloat quantize;  // kernels that have the same function here can share their inputs
    void (*multiply)(const Kernel&, const Product&);

    size_t input_bytes(int columns) const {
        const size_t padded = size_t(columns + input_block - 1) / input_block * input_block;
        return padded * granule_bytes / granule;
    }
};

// The `quantize` of a kernel that takes activations as they are.
void copy_floats(const float* values, void* copy, int64_t count);

constexpr int kRowMultiple = 16;  // kernels are at their fastest on multiples of this many rows

constexpr size_t scratch_bytes(int columns) { return size_t(columns + 255) / 256 * 256 * kRowMultiple * 2; }

// silu(min(gate, limit), sharpened by alpha) * (clamp(up, limit) + shift). Plain SwiGLU has no limit, alpha 1 and shift
// 0.
struct Gating {
    float alpha;
    float limit;
    float shift;
};

struct VectorOps {
    void (*gate)(float* gate, const float* up, int count, Gating gating);  // the result replaces `gate`
    void (*add_scaled)(float* total, const float* values, int count, float weight);
    const AttentionKernels* attention;  // null if it is left to ggml
    void (*sigmoid)(float* values, int count);
    DeltaFunction delta_step;  // null if it is left to ggml
};

// From the slowest to the fastest.
enum class Instructions { Portable, Avx2, AvxVnni, Avx512, Avx512Vbmi, Count };

bool is_usable(Instructions instructions);  // the processor has them, and the library was built for them
Instructions best_instructions();
const char* describe(Instructions instructions);

// Null for a type that can't hold weights.
const Kernel* find_kernel(ggml::Type type, Instructions instructions = best_instructions());

const VectorOps& vector_ops(Instructions instructions = best_instructions());

}  // namespace strata::cpu
