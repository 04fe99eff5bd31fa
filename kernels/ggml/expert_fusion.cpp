#include "ggml/expert_fusion.h"

#include <cstdlib>

#include "ggml/block.h"
#include "ggml/nodes.h"
#include "ggml/state.h"
#include "tiers/counters.h"

namespace strata::ggml {
namespace {

// Two jobs that write to different places, and read nothing that the other writes.
class JobPair final : public cpu::Job {
public:
    JobPair(std::unique_ptr<cpu::Job> first, std::unique_ptr<cpu::Job> second, int threads)
        : jobs_{std::move(first), std::move(second)},
          workspaces_{shared_.add(jobs_[0]->workspace_bytes(threads)),
                      shared_.add(jobs_[1]->workspace_bytes(threads))} {}

    void run(int thread) override {
        attaching_.run_and_wait(2, [this](int job) { jobs_[job]->attach(shared(workspaces_[job])); });
        for (const auto& job : jobs_) job->run(thread);
    }

private:
    std::unique_ptr<cpu::Job> jobs_[2];
    size_t workspaces_[2];
    cpu::Phase attaching_;
};

// The next node that computes something, if it is an `op` of `source`. Then `index` moves to it.
const Tensor* take(const Graph& graph, int& index, Op op, const Tensor* source) {
    const int next = next_computed(graph, index);
    if (next == graph.n_nodes) return nullptr;
    const Tensor* node = graph.nodes[next];
    if (node->op != op || !(node->flags & kFlagCompute) || (source && node->src[0] != source)) return nullptr;
    index = next;
    return node;
}

// Extends the block over "multiply each slot by its router weight, then add the slots up", if that follows node
// `last`. Returns the block's last node.
int take_weighted_sum(const Graph& graph, int last, cpu::ExpertBlock& block) {
    int index = last;
    const Tensor *results = graph.nodes[last], *weighted = take(graph, index, Op::Mul, results);
    if (!weighted || block.slots < 2 || !is_private(graph, results) || !is_private(graph, weighted, block.slots)) {
        return last;
    }
    const Tensor* weights = weighted->src[1];
    if (weights->type != Type::F32 || weights->ne[0] != 1 || weights->ne[1] != block.slots ||
        weights->ne[2] != block.tokens) {
        return last;
    }
    const auto is_slot = [&](const Tensor* view, int slot) {
        return view->op == Op::View && view->src[0] == weighted && view->ne[0] == weighted->ne[0] &&
               view->ne[1] == block.tokens && view->nb[1] == weighted->nb[2] && is_matrix(view) &&
               view->data == static_cast<uint8_t*>(weighted->data) + slot * weighted->nb[1] && is_private(graph, view);
    };
    const Tensor* total = nullptr;
    for (int slot = 1; slot < block.slots; ++slot) {
        if (total && !is_private(graph, total)) return last;
        total = take(graph, index, Op::Add, total);
        if (!total || !is_slot(total->src[1], slot) || (slot == 1 && !is_slot(total->src[0], 0))) return last;
    }
    block.router_weights = rows_of<const float>(weights, 2);
    block.outputs = rows_of<float>(total);
    return index;
}

// The weights that a norm has last multiplied `values` by, or null.
const float* norm_of(const Tensor* values) {
    if (values->op == Op::Reshape) values = values->src[0];
    const Tensor* norm = values->op == Op::Mul ? values->src[1] : nullptr;
    const bool is_norm = norm && norm->op == Op::None && has_float_rows(norm) && norm->ne[0] == values->ne[0] &&
                         norm->ne[1] == 1 && is_in_plain_memory(norm);
    return is_norm ? static_cast<float*>(norm->data) : nullptr;
}

Fusion fuse_block(const Graph& graph, const Block& found, int threads) {
    cpu::ExpertBlock block = describe(found, [](const Tensor* tensor) { return tensor->data; });
    block.outputs = rows_of<float>(graph.nodes[found.last], 2);
    block.unrouted_count = tiers::unrouted_count(found.layer);
    if (state().tiers.disk) state().tiers.input_norms[found.layer] = norm_of(found.inputs);
    const int last = take_weighted_sum(graph, found.last, block);
    return {make_expert_job(block, found.layer, threads), last};
}

std::unique_ptr<cpu::Job> lone_job(const Projection& part, int layer, cpu::Role role, int threads) {
    cpu::ExpertBlock block = describe(part, role);
    block.outputs = rows_of<float>(part.product, 2);
    block.outputs.data = block.outputs.at(0) + part.first_row;
    if (block.counts) block.unrouted_count = tiers::unrouted_count(layer);
    return make_expert_job(block, layer, threads);
}

// The disk tier keeps the halves of a merged matrix apart.
std::unique_ptr<cpu::Job> lone_product(const Tensor* product, int threads) {
    const ExpertName name = expert_name(product->src[0]);
    const int rows = int(product->ne[0]) / (name.merged ? 2 : 1);
    auto job = lone_job({product, nullptr, nullptr, 0, rows}, name.layer, name.role, threads);
    if (!name.merged) return job;
    auto second = lone_job({product, nullptr, nullptr, rows, rows}, name.layer, cpu::kUp, threads);
    return std::make_unique<JobPair>(std::move(job), std::move(second), threads);
}

bool has_plain_weights(const Projection& projection) {
    return !projection.product || is_in_plain_memory(projection.product->src[0]);
}

}  // namespace

void note_if_router(const Tensor* product) {
    tiers::Tiers& tiers = state().tiers;
    const Tensor* weights = product->src[0];
    if (!tiers.disk || !std::strstr(weights->name, ".ffn_gate_inp.weight") || !is_in_plain_memory(weights)) return;
    const int layer = std::atoi(weights->name + std::strlen("blk."));
    if (tiers.disk->holds(layer) && tiers::Router::can_copy(weights_of(weights))) {
        tiers.routers.try_emplace(layer, weights_of(weights), norm_of(product->src[1]));
    }
}

Fusion fuse_experts(const Graph& graph, int first, int threads) {
    const Tensor* product = graph.nodes[first];
    if (!is_routed_product(product) || !is_in_plain_memory(product->src[0])) return {};
    const std::optional<Block> block = match_block(graph, first);
    if (block && block->alone && std::all_of(block->projections, block->projections + cpu::kRoles, has_plain_weights)) {
        return fuse_block(graph, *block, threads);
    }
    if (expert_name(product->src[0]).layer >= 0) tiers::count(tiers::kLoneProducts);
    return {lone_product(product, threads), first};
}

}  // namespace strata::ggml
