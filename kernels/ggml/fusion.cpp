#include "ggml/fusion.h"

#include <cmath>
#include <cstdlib>
#include <optional>

#include "cpu/dense.h"
#include "cpu/experts.h"
#include "ggml/attention.h"
#include "ggml/host.h"
#include "ggml/state.h"
#include "ggml/tensors.h"
#include "tiers/counters.h"

namespace strata::ggml {
namespace {

// How many nodes of the whole graph, of which `graph` is a part, read `tensor`.
int use_count(const Graph& graph, const Tensor* tensor) {
    const HashSet& set = graph.visited_hash_set;
    size_t slot = (uintptr_t(tensor) >> 4) % set.size;
    for (size_t tried = 0; tried < set.size && (set.used[slot / 32] >> slot % 32 & 1); ++tried) {
        if (set.keys[slot] == tensor) return graph.use_counts[slot];
        slot = (slot + 1) % set.size;
    }
    return -1;
}

// Walks forward over the nodes that compute something.
class Cursor {
public:
    Cursor(const Graph& graph, int first) : graph_(&graph), last_(first - 1) {}

    int last() const { return last_; }

    // The next node if it is an `op` (of `source`, if given). Otherwise null, and the cursor stays.
    const Tensor* take(Op op, const Tensor* source = nullptr) {
        int next = last_ + 1;
        while (next < graph_->n_nodes && is_view(graph_->nodes[next])) ++next;
        if (next == graph_->n_nodes) return nullptr;
        const Tensor* node = graph_->nodes[next];
        if (node->op != op || !(node->flags & kFlagCompute) || (source && node->src[0] != source)) return nullptr;
        last_ = next;
        return node;
    }

    // A fused job never writes the results in between, so nothing else may read them.
    bool is_private(const Tensor* tensor, int uses = 1) const {
        return !(tensor->flags & kFlagOutput) && use_count(*graph_, tensor) == uses;
    }

private:
    const Graph* graph_;
    int last_;
};

bool has_plain_rows(const Tensor* weights) {
    const TypeTraits& traits = *host().type_traits(weights->type);
    return weights->nb[0] == traits.type_size && weights->nb[1] == weights->ne[0] / traits.blck_size * traits.type_size;
}

// A product with routed weights, and the bias that may follow it.
struct Projection {
    const Tensor* product;
    const Tensor* result;
    cpu::Weights weights;
    cpu::Rows<const float> bias;

    // The rows that a view of the result shows, when gate and up are stored as one matrix.
    Projection part(const Tensor* view) const {
        const size_t first = view->view_offs / sizeof(float);
        Projection part = *this;
        part.weights.data = weights.at(0, int(first));
        part.weights.rows = int(view->ne[0]);
        if (bias) part.bias.data = static_cast<float*>(bias.data) + first;
        return part;
    }
};

std::optional<Projection> take_projection(Cursor& cursor) {
    const Tensor* product = cursor.take(Op::MulMatId);
    if (!product) return {};
    const cpu::Weights weights = weights_of(product->src[0]);
    if (!weights.kernel || !has_plain_rows(product->src[0]) || !has_float_rows(product->src[1])) return {};
    return Projection{product, product, weights, {}};
}

void take_bias(Cursor& cursor, Projection& projection) {
    Cursor ahead = cursor;
    const Tensor* sum = ahead.take(Op::AddId, projection.product);
    if (!sum || !has_float_rows(sum->src[1]) || !cursor.is_private(projection.product)) return;
    projection.result = sum;
    projection.bias = rows_of<const float>(sum->src[1]);
    cursor = ahead;
}

bool shows_columns_of(const Tensor* view, const Tensor* whole) {
    return view->op == Op::View && view->src[0] == whole &&
           view->view_offs + view->ne[0] * sizeof(float) <= whole->nb[1] && view->ne[1] == whole->ne[1] &&
           view->ne[2] == whole->ne[2] && view->nb[1] == whole->nb[1] && view->nb[2] == whole->nb[2];
}

struct GatedUnit {
    Projection gate, up;
    const Tensor* activation;
};

std::optional<GatedUnit> take_gated_unit(Cursor& cursor) {
    auto first = take_projection(cursor);
    if (!first) return {};
    take_bias(cursor, *first);
    auto second = take_projection(cursor);
    if (second) take_bias(cursor, *second);
    const Tensor* glu = cursor.take(Op::Glu);
    if (!glu || !glu->src[1] || glu->op_params[1] != 0) return {};
    const Tensor *gate = glu->src[0], *up = glu->src[1];
    if (!cursor.is_private(gate) || !cursor.is_private(up)) return {};
    if (!second) {
        const Tensor* both = first->result;
        if (!shows_columns_of(gate, both) || !shows_columns_of(up, both) || !cursor.is_private(both, 2)) return {};
        return GatedUnit{first->part(gate), first->part(up), glu};
    }
    if (first->result == up) std::swap(first, second);
    const bool same_routes =
        first->product->src[1] == second->product->src[1] && first->product->src[2] == second->product->src[2];
    if (first->result != gate || second->result != up || !same_routes) return {};
    return GatedUnit{*first, *second, glu};
}

std::optional<cpu::Gating> gating_of(const Tensor* glu) {
    switch (GluOp(glu->op_params[0])) {
        case GluOp::SwiGlu:
            return cpu::Gating{1, INFINITY, 0};
        case GluOp::SwiGluOai:
            return cpu::Gating{float_parameter(glu, 2), float_parameter(glu, 3), 1};
    }
    return {};
}

// Extends the block over "multiply each slot by its router weight, then add the slots up", if that comes next.
void take_weighted_sum(Cursor& cursor, Projection down, cpu::ExpertBlock& block) {
    Cursor ahead = cursor;
    take_bias(ahead, down);
    // With other ids, the bias would also apply to slots that are not computed here.
    if (down.bias && down.result->src[2] != down.product->src[2]) return;
    const Tensor* weighted = ahead.take(Op::Mul, down.result);
    if (!weighted || block.slots < 2 || !ahead.is_private(down.result) || !ahead.is_private(weighted, block.slots))
        return;
    const Tensor* weights = weighted->src[1];
    if (weights->type != Type::F32 || weights->ne[0] != 1 || weights->ne[1] != block.slots ||
        weights->ne[2] != block.tokens) {
        return;
    }
    const auto is_slot = [&](const Tensor* view, int slot) {
        return view->op == Op::View && view->src[0] == weighted && view->ne[0] == weighted->ne[0] &&
               view->ne[1] == block.tokens && view->nb[1] == weighted->nb[2] && is_matrix(view) &&
               view->data == static_cast<uint8_t*>(weighted->data) + slot * weighted->nb[1] && ahead.is_private(view);
    };
    const Tensor* total = nullptr;
    for (int slot = 1; slot < block.slots; ++slot) {
        if (total && !ahead.is_private(total)) return;
        total = ahead.take(Op::Add, total);
        if (!total || !is_slot(total->src[1], slot) || (slot == 1 && !is_slot(total->src[0], 0))) return;
    }
    block.down_bias = down.bias;
    block.router_weights = rows_of<const float>(weights, 2);
    block.outputs = rows_of<float>(total);
    cursor = ahead;
}

int layer_of(const Tensor* weights) {
    return std::strncmp(weights->name, "blk.", 4) == 0 ? std::atoi(weights->name + 4) : -1;
}

void note_if_router(const Tensor* product) {
    const Tensor *weights = product->src[0], *input = product->src[1];
    if (!std::strstr(weights->name, ".ffn_gate_inp.weight")) return;
    const Tensor* norm = input->op == Op::Mul ? input->src[1] : nullptr;
    const bool is_norm = norm && norm->op == Op::None && norm->type == Type::F32 && norm->ne[0] == input->ne[0] &&
                         norm->ne[1] == 1 && is_in_plain_memory(norm);
    state().tiers.routers[layer_of(weights)] = {weights_of(weights),
                                                is_norm ? static_cast<float*>(norm->data) : nullptr};
}

Fusion fuse_experts(const Graph& graph, int first, int threads) {
    Cursor cursor(graph, first);
    const auto unit = take_gated_unit(cursor);
    if (!unit) return {};
    const auto gating = gating_of(unit->activation);
    const auto down = take_projection(cursor);
    const Tensor *inputs = unit->gate.product->src[1], *ids = unit->gate.product->src[2];
    if (!gating || !down || down->product->src[1] != unit->activation || down->product->src[2] != ids) return {};
    if (!cursor.is_private(unit->activation) || inputs->ne[1] != 1 || ids->nb[0] != sizeof(int32_t)) return {};

    cpu::ExpertBlock block{};
    block.gate = unit->gate.weights;
    block.up = unit->up.weights;
    block.down = down->weights;
    block.gate_bias = unit->gate.bias;
    block.up_bias = unit->up.bias;
    block.gating = *gating;
    block.vectors = &cpu::vector_ops();
    block.experts = int(down->product->src[0]->ne[2]);
    block.slots = int(ids->ne[0]);
    block.tokens = int(ids->ne[1]);
    block.inputs = rows_of<const float>(inputs, 2);
    block.ids = rows_of<const int32_t>(ids);
    block.outputs = rows_of<float>(down->product, 2);
    const int layer = layer_of(down->product->src[0]);
    block.counts = tiers::routing_counts(layer, block.experts);
    take_weighted_sum(cursor, *down, block);
    if (state().catalog.count(layer)) {
        return {std::make_unique<tiers::TieredJob>(block, layer, state().tiers, threads), cursor.last()};
    }
    return {std::make_unique<cpu::ExpertJob>(block, threads), cursor.last()};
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
