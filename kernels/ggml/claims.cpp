#include "ggml/claims.h"

#include "ggml/attention.h"
#include "ggml/fusion.h"
#include "ggml/host.h"
#include "ggml/state.h"
#include "ggml/tensors.h"

namespace strata::ggml {
namespace {

template <class Test>
bool any_gpu(Test test) {
    for (size_t index = 0; index < host().device_count(); ++index) {
        Device* device = host().device_at(index);
        const DeviceType type = device->get_type(device);
        if (type != DeviceType::Cpu && type != DeviceType::Accelerator && test(device)) return true;
    }
    return false;
}

// The scheduler streams a big batch to a GPU only if the operation would otherwise go to ggml's CPU backend.
bool gpu_wants(const Tensor* node) {
    return any_gpu(
        [node](Device* gpu) { return gpu->offload_op && gpu->supports_op(gpu, node) && gpu->offload_op(gpu, node); });
}

bool is_routed_product(const Tensor* node) {
    return node->op == Op::MulMatId && cpu::find_kernel(node->src[0]->type) && is_in_plain_memory(node->src[0]) &&
           has_float_rows(node->src[1]);
}

// Whether a node only carries on from a routed product that Strata claims, within one expert block.
bool continues_expert_block(const Tensor* node) {
    while (node->op == Op::Glu || node->op == Op::AddId || node->op == Op::View) node = node->src[0];
    return is_routed_product(node) && !gpu_wants(node);
}

// The small steps between the products. ggml computes them either way, but in Strata's part of the graph they don't
// cost a hand-over each, and the weighted sum of the experts can be fused.
bool is_glue(const Tensor* node) {
    switch (node->op) {
        case Op::Add:
        case Op::AddId:
        case Op::Argsort:
        case Op::Clamp:
        case Op::Div:
        case Op::GetRows:
        case Op::Glu:
        case Op::Mul:
        case Op::MulMat:
        case Op::RmsNorm:
        case Op::Rope:
        case Op::Scale:
        case Op::SetRows:
        case Op::SoftMax:
        case Op::SumRows:
        case Op::Unary:
            return node->src[0]->type == Type::F32;
        default:
            return false;
    }
}

}  // namespace

bool claims_weights(const Tensor* probe) { return is_routed_product(probe) || is_native_product(probe); }

bool claims_operation(const Tensor* node) {
    if (is_view(node)) return true;
    if (claims_weights(node)) return !gpu_wants(node);
    if (any_gpu([](Device*) { return true; })) return continues_expert_block(node);
    if (node->op == Op::FlashAttention) return state().takes_attention && is_native_attention(node);
    Device* cpu = host().device_by_type(DeviceType::Cpu);
    return is_glue(node) && cpu->supports_op(cpu, node);
}

}  // namespace strata::ggml
