// Views of memory that ggml owns. Strides are in bytes.
#pragma once

#include "cpu/kernel.h"

namespace strata::cpu {

// One matrix, or a stack with one per expert.
struct Weights {
    const Kernel* kernel = nullptr;
    const uint8_t* data = nullptr;
    int rows = 0;
    int columns = 0;
    size_t row_bytes = 0;
    size_t expert_bytes = 0;

    const uint8_t* at(int expert, int row) const { return data + expert * expert_bytes + row * row_bytes; }

    // The caller fills in the inputs and outputs.
    Product product(int expert, int first_row, int row_count, uint8_t* scratch) const {
        return {at(expert, first_row), row_bytes, row_count, columns, nullptr, 0, nullptr, 0, nullptr, scratch};
    }
};

// Rows of items, numbered by up to two indices.
template <class Item>
struct Rows {
    void* data = nullptr;
    size_t stride = 0;
    size_t inner_stride = 0;

    explicit operator bool() const { return data; }
    Item* at(int index, int inner = 0) const {
        return reinterpret_cast<Item*>(static_cast<uint8_t*>(data) + index * stride + inner * inner_stride);
    }
};

}  // namespace strata::cpu
