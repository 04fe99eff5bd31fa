// ggml's flash attention node, for Strata's attention job.
#pragma once

#include "cpu/attention.h"
#include "ggml/tensors.h"

namespace strata::ggml {

enum AttentionSource { kQueries, kKeys, kValues, kMask, kSinks, kCellLists, kAttentionSources };

inline bool is_native_attention(const Tensor* node) {
    const Tensor *keys = node->src[kKeys], *values = node->src[kValues], *mask = node->src[kMask];
    const auto has_half_rows = [](const Tensor* tensor) {
        return tensor && tensor->type == Type::F16 && tensor->nb[0] == 2 && tensor->ne[0] % cpu::kBlockCells == 0;
    };
    const int64_t cells = node->src[kCellLists] ? node->src[kCellLists]->ne[0] : keys->ne[1];
    const bool plain_softmax = float_parameter(node, 1) == 0 && float_parameter(node, 2) == 0;  // no ALiBi, no cap
    const auto fits_slices = [node](const Tensor* tensor) {
        return tensor->ne[3] == 1 || tensor->ne[3] == node->ne[3];
    };
    return cpu::vector_ops().attend && plain_softmax && !node->src[kAttentionSources] &&
           has_float_rows(node->src[kQueries]) && has_half_rows(keys) && has_half_rows(values) && has_half_rows(mask) &&
           mask->ne[0] == cells && mask->ne[2] == 1 && keys->ne[2] == values->ne[2] && fits_slices(keys) &&
           fits_slices(values) && fits_slices(mask);
}

inline cpu::Attention attention_of(const Tensor* node) {
    const auto grid = [](const Tensor* tensor) {
        return cpu::Grid{static_cast<uint8_t*>(tensor->data),
                         {tensor->nb[1], tensor->nb[2], tensor->ne[3] > 1 ? tensor->nb[3] : 0}};
    };
    const Tensor *queries = node->src[kQueries], *keys = node->src[kKeys], *lists = node->src[kCellLists];
    cpu::Attention attention{};
    attention.tokens = int(queries->ne[1]);
    attention.heads = int(queries->ne[2]);
    attention.kv_heads = int(keys->ne[2]);
    attention.slices = int(queries->ne[3]);
    attention.cells = int(lists ? lists->ne[0] : keys->ne[1]);
    attention.key_size = int(keys->ne[0]);
    attention.value_size = int(node->ne[0]);
    attention.scale = float_parameter(node, 0);
    attention.queries = grid(queries);
    attention.outputs = grid(node);
    std::swap(attention.outputs.strides[0], attention.outputs.strides[1]);  // it comes by head, then token
    attention.keys = grid(keys);
    attention.values = grid(node->src[kValues]);
    attention.masks = grid(node->src[kMask]);
    if (lists) attention.cell_lists = {static_cast<uint8_t*>(lists->data), {0, 0, lists->nb[1]}};
    if (node->src[kSinks]) attention.sinks = static_cast<const float*>(node->src[kSinks]->data);
    return attention;
}

}  // namespace strata::ggml
