// The nodes by which sparse attention chooses its cells, as Strata's jobs.
#pragma once

#include <memory>

#include "cpu/indexer.h"
#include "cpu/top_k.h"
#include "ggml/shapes.h"

namespace strata::ggml {

// Null for quantized keys, whose kernels would round the queries, and for a cache with a stream for each slot.
inline std::unique_ptr<cpu::Job> indexer_job(const Tensor* node) {
    const Tensor *queries = node->src[0], *keys = node->src[1], *weights = node->src[2], *mask = node->src[3];
    const cpu::Kernel* kernel = cpu::find_kernel(keys->type);
    if (!kernel || kernel->quantize != cpu::copy_floats || node->ne[3] != 1) return nullptr;
    cpu::Indexer indexer{};
    indexer.tokens = int(queries->ne[2]);
    indexer.heads = int(queries->ne[1]);
    indexer.keys = {kernel, static_cast<const uint8_t*>(keys->data), int(keys->ne[2]), int(keys->ne[0]), keys->nb[2]};
    indexer.queries = rows_of<const float>(queries, 2);
    indexer.weights = rows_of<const float>(weights);
    indexer.masks = rows_of<const uint16_t>(mask);
    indexer.scores = rows_of<float>(node);
    indexer.widen_mask = host().type_traits(Type::F16)->to_float;
    return std::make_unique<cpu::IndexerJob>(indexer);
}

inline std::unique_ptr<cpu::Job> top_k_job(const Tensor* node) {
    const Tensor* values = node->src[0];
    if (!is_dense(values)) return nullptr;
    return std::make_unique<cpu::TopKJob>(cpu::TopK{int(elements_of(node) / node->ne[0]), int(values->ne[0]),
                                                    int(node->ne[0]), static_cast<const float*>(values->data),
                                                    static_cast<int32_t*>(node->data)});
}

}  // namespace strata::ggml
