#include "ggml/fusion.h"

#include "cpu/dense.h"
#include "ggml/attention.h"
#include "ggml/expert_fusion.h"
#include "ggml/sparse_attention.h"
#include "ggml/tensors.h"

namespace strata::ggml {

bool is_native_product(const Tensor* node) {
    if (node->op != Op::MulMat) return false;
    const Tensor *weights = node->src[0], *inputs = node->src[1];
    const cpu::Kernel* kernel = cpu::find_kernel(weights->type);
    return kernel && kernel->native && is_in_plain_memory(weights) && is_matrix(weights) && has_plain_rows(weights) &&
           is_matrix(inputs) && has_float_rows(inputs);
}

Fusion fuse(const Graph& graph, int first, int threads) {
    const Tensor* node = graph.nodes[first];
    if (!(node->flags & kFlagCompute) || node->ne[1] == 0 || node->ne[2] == 0) return {};
    if (node->op == Op::MulMatId) return fuse_experts(graph, first, threads);
    if (node->op == Op::FlashAttention && !attention_problem(node)) {
        return {std::make_unique<cpu::AttentionJob>(attention_of(node), *cpu::vector_ops().attention, threads), first};
    }
    if (node->op == Op::Indexer) return {indexer_job(node), first};
    if (node->op == Op::TopK) return {top_k_job(node), first};
    if (node->op == Op::MulMat) note_if_router(node);
    if (!is_native_product(node)) return {};
    const cpu::DenseProduct product{weights_of(node->src[0]), int(node->ne[1]), rows_of<const float>(node->src[1]),
                                    rows_of<float>(node)};
    return {std::make_unique<cpu::DenseJob>(product, threads), first};
}

}  // namespace strata::ggml
