// Questions about ggml's tensors, and views of them for the kernels.
#pragma once

#include <cstring>

#include "cpu/matrix.h"
#include "ggml/host.h"

namespace strata::ggml {

inline bool is_view(const Tensor* node) {
    return node->op == Op::None || node->op == Op::Reshape || node->op == Op::View || node->op == Op::Permute ||
           node->op == Op::Transpose;
}

inline bool has_float_rows(const Tensor* tensor) { return tensor->type == Type::F32 && tensor->nb[0] == sizeof(float); }

inline bool has_plain_rows(const Tensor* weights) {
    const TypeTraits& traits = *host().type_traits(weights->type);
    return weights->nb[0] == traits.type_size && weights->nb[1] == weights->ne[0] / traits.blck_size * traits.type_size;
}

// An adapter's tensors are named after the weights that they change, and must not be taken for those.
inline bool is_lora(const Tensor* weights) { return std::strstr(weights->name, ".lora_"); }

inline bool is_matrix(const Tensor* tensor) { return tensor->ne[2] == 1 && tensor->ne[3] == 1; }

// ggml's own buffer types, such as the one that repacks, keep weights in a layout of their own.
inline bool is_in_plain_memory(const Tensor* tensor) {
    BufferType* type = tensor->buffer ? tensor->buffer->buft : nullptr;
    return type && type->is_host && type->is_host(type);
}

inline float float_parameter(const Tensor* node, int index) {
    float value;
    std::memcpy(&value, node->op_params + index, sizeof value);
    return value;
}

inline cpu::Weights weights_of(const Tensor* tensor) {
    return {cpu::find_kernel(tensor->type),
            static_cast<const uint8_t*>(tensor->data),
            int(tensor->ne[1]),
            int(tensor->ne[0]),
            tensor->nb[1],
            tensor->nb[2]};
}

// Rows numbered by dimension `outer`, and then by dimension 1.
template <class Item>
cpu::Rows<Item> rows_of(const Tensor* tensor, int outer = 1) {
    return {tensor->data, tensor->nb[outer], tensor->nb[1]};
}

}  // namespace strata::ggml
