#include "ggml/fusion.h"

#include <cstdlib>

#include "cpu/dense.h"
#include "ggml/attention.h"
#include "ggml/expert_fusion.h"
#include "ggml/state.h"
#include "ggml/tensors.h"

namespace strata::ggml {
namespace {

void note_if_router(const Tensor* product) {
    const Tensor *weights = product->src[0], *input = product->src[1];
    if (!std::strstr(weights->name, ".ffn_gate_inp.weight")) return;
    const Tensor* norm = input->op == Op::Mul ? input->src[1] : nullptr;
    const bool is_norm = norm && norm->op == Op::None && norm->type == Type::F32 && norm->ne[0] == input->ne[0] &&
                         norm->ne[1] == 1 && is_in_plain_memory(norm);
    state().tiers.routers[std::atoi(weights->name + std::strlen("blk."))] = {
        weights_of(weights), is_norm ? static_cast<float*>(norm->data) : nullptr};
}

}  // namespace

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
    if (node->op == Op::FlashAttention && is_native_attention(node)) {
        return {std::make_unique<cpu::AttentionJob>(attention_of(node), cpu::vector_ops().attend, threads), first};
    }
    if (!is_native_product(node)) return {};
    if (state().tiers.disk) note_if_router(node);
    const cpu::DenseProduct product{weights_of(node->src[0]), int(node->ne[1]), rows_of<const float>(node->src[1]),
                                    rows_of<float>(node)};
    return {std::make_unique<cpu::DenseJob>(product, threads), first};
}

}  // namespace strata::ggml
