// ggml's flash attention node, for Strata's attention job.
#pragma once

#include <optional>

#include "cpu/attention.h"
#include "ggml/tensors.h"

namespace strata::ggml {

enum AttentionSource { kQueries, kKeys, kValues, kMask, kSinks, kCellLists, kAttentionSources };

inline std::optional<cpu::CacheType> cache_type_of(const Tensor* rows) {
    if (rows->nb[0] != host().type_traits(rows->type)->type_size) return {};
    if (rows->type == Type::F16) return cpu::CacheType::F16;
    if (rows->type == Type::Q8_0) return cpu::CacheType::Q8_0;
    if (rows->type == Type::Q4_0) return cpu::CacheType::Q4_0;
    return {};
}

// Why Strata can't compute a node, in words for the user; or null if it can.
inline const char* attention_problem(const Tensor* node) {
    const Tensor *keys = node->src[kKeys], *values = node->src[kValues], *mask = node->src[kMask];
    if (!cpu::vector_ops().attention) return "Strata's needs a processor with AVX2";
    if (!cache_type_of(keys) || !cache_type_of(values)) return "Strata's doesn't read this type of KV cache";
    if (keys->ne[0] % cpu::kBand || values->ne[0] % cpu::kBand) return "the model's head size is no multiple of 32";
    if (float_parameter(node, 1) != 0) return "the model uses ALiBi";
    const int64_t cells = node->src[kCellLists] ? node->src[kCellLists]->ne[0] : keys->ne[1];
    const auto fits_slices = [node](const Tensor* tensor) {
        return tensor->ne[3] == 1 || tensor->ne[3] == node->ne[3];
    };
    const bool mask_fits = mask && mask->type == Type::F16 && mask->nb[0] == 2 && mask->ne[0] == cells &&
                           cells % cpu::kBand == 0 && mask->ne[2] == 1 && fits_slices(mask);
    const bool fits = mask_fits && !node->src[kAttentionSources] && has_float_rows(node->src[kQueries]) &&
                      keys->ne[2] == values->ne[2] && fits_slices(keys) && fits_slices(values);
    return fits ? nullptr : "Strata's doesn't know the shape of this model's mask or heads";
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
    attention.key_type = *cache_type_of(keys);
    attention.value_type = *cache_type_of(node->src[kValues]);
    attention.scale = float_parameter(node, 0);
    attention.cap = float_parameter(node, 2);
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
