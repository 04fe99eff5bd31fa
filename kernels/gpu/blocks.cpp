#include "gpu/blocks.h"

#include <unordered_set>
#include <utility>

#include "ggml/tensors.h"

namespace strata::gpu {
namespace {

using Set = std::unordered_set<const Tensor*>;

bool is_used(const ggml::HashSet& set, size_t slot) { return set.used[slot / 32] >> slot % 32 & 1; }

bool reads_any(const Tensor* node, const Set& set) {
    return std::any_of(std::begin(node->src), std::end(node->src), [&](auto* read) { return read && set.count(read); });
}

bool is_live(const Tensor* node) { return node->flags & ggml::kFlagCompute && node->ne[1] && node->ne[2]; }

// A block ends once it has all its layer's products, at the first node that leaves no earlier one waiting to be read.
Block follow(const Graph& graph, int first, Layer* layer, const FindLayer& layer_of) {
    Block block{layer, first, first, {}, {}, graph.nodes[first]->src[2], false};
    int unread = 0, last_product = first;
    for (int index = first; index < graph.n_nodes; ++index) {
        Tensor* node = graph.nodes[index];
        const Layer* own = is_live(node) ? layer_of(node) : nullptr;
        if (own && (own != layer || node->src[2] != block.ids)) break;
        const auto reads = std::count_if(std::begin(node->src), std::end(node->src),
                                         [&](const Tensor* read) { return read && block.has(read); });
        if (!own && !reads) continue;
        if (own) block.products.push_back(node), last_product = index;
        block.nodes.push_back(node);
        unread -= int(reads);
        if (!unread && block.products.size() == layer->stacks.size()) {
            block.last = index;
            block.closed = true;
            return block;
        }
        unread += graph.use_counts[hash_slot(graph.visited_hash_set, node)];
    }
    block.last = last_product;
    return block;
}

void hoist_inputs(Graph& graph, const Block& block) {
    Set needed(block.nodes.begin(), block.nodes.end());
    for (int index = block.last; index >= block.first; --index) {
        const Tensor* node = graph.nodes[index];
        if (needed.count(node)) needed.insert(std::begin(node->src), std::end(node->src));
    }
    std::stable_partition(graph.nodes + block.first, graph.nodes + block.last,
                          [&](const Tensor* node) { return needed.count(node) && !block.has(node); });
}

// llama.cpp lists the weighted sum of the routes, then the shared expert, and then the node that adds the two.
void hoist_shared_expert(Graph& graph, const Block& block) {
    Tensor **const sum = graph.nodes + block.last + 1, **const end = graph.nodes + graph.n_nodes;
    Set dependent{block.nodes.back()};
    Tensor** shared = sum;
    for (; shared != end && reads_any(*shared, dependent); ++shared) {
        if ((*shared)->op == Op::MulMat) return;
        dependent.insert(*shared);
    }
    Tensor** join = std::find_if(shared, end, [&](const Tensor* node) { return reads_any(node, dependent); });
    const auto is_product = [](const Tensor* node) { return node->op == Op::MulMat; };
    const auto must_stay = [](const Tensor* node) {
        return node->op == Op::MulMatId || (node->view_src && !ggml::is_view(node) && node->op != Op::Clamp);
    };
    if (std::any_of(shared, join, is_product) && std::none_of(shared, join, must_stay)) std::rotate(sum, shared, join);
}

}  // namespace

std::vector<Tensor> Block::weights_in(const Stacks& stacks, int count, Buffer* buffer) const {
    std::vector<Tensor> weights;
    for (const Tensor* product : products) {
        Tensor& tensor = weights.emplace_back(*product->src[0]);
        tensor.buffer = buffer;
        tensor.data = stacks.matrix(layer->stack_of(product->src[0]), 0);
        tensor.ne[2] = count;
        tensor.nb[3] = count * tensor.nb[2];
    }
    return weights;
}

size_t hash_slot(const ggml::HashSet& set, const Tensor* tensor) {
    size_t slot = (uintptr_t(tensor) >> 4) % set.size;
    while (is_used(set, slot) && set.keys[slot] != tensor) slot = (slot + 1) % set.size;
    return slot;
}

std::vector<Block> find_blocks(const Graph& graph, const FindLayer& layer_of) {
    std::vector<Block> blocks;
    for (int index = 0; index < graph.n_nodes; ++index) {
        Layer* layer = is_live(graph.nodes[index]) ? layer_of(graph.nodes[index]) : nullptr;
        if (layer) index = blocks.emplace_back(follow(graph, index, layer, layer_of)).last;
    }
    return blocks;
}

void reorder(Graph& graph, const Block& block) {
    if (!block.closed) return;
    hoist_inputs(graph, block);
    hoist_shared_expert(graph, block);
}

bool skip_if_unread(Graph& graph, const Block& block) {
    Set dependent{block.nodes.back()};
    const auto uses_of = [&](const Tensor* node) { return graph.use_counts[hash_slot(graph.visited_hash_set, node)]; };
    int unread = uses_of(block.nodes.back());
    for (int index = block.last + 1; index < graph.n_nodes; ++index) {
        const Tensor* node = graph.nodes[index];
        const auto reads = std::count_if(std::begin(node->src), std::end(node->src),
                                         [&](const Tensor* read) { return dependent.count(read); });
        unread -= int(reads);
        if (!reads || !api().bytes_of(node)) continue;
        const bool writes_elsewhere = node->view_src && !dependent.count(node->view_src);
        if (node->flags & ggml::kFlagOutput || writes_elsewhere || node->op == Op::MulMatId) return false;
        dependent.insert(node);
        unread += uses_of(node);
    }
    if (unread || !block.closed) return false;
    for (Tensor* node : block.nodes) node->flags &= ~ggml::kFlagCompute;
    return true;
}

int first_reader(const Graph& graph, const Block& block, int end) {
    const Set result{block.nodes.back()};
    const auto reads = [&](const Tensor* node) { return reads_any(node, result); };
    return int(std::find_if(graph.nodes + block.last + 1, graph.nodes + end, reads) - graph.nodes);
}

void visit_whole(const Graph& part, const std::function<void(const Tensor*)>& visit) {
    const ggml::HashSet& set = part.visited_hash_set;
    for (size_t slot = 0; slot < set.size; ++slot) {
        if (!is_used(set, slot)) continue;
        visit(set.keys[slot]);
        for (const Tensor* source : set.keys[slot]->src) {
            if (source) visit(source);  // the scheduler's copies are not in the set
        }
    }
}

std::vector<int> count_routes(const Block& block, const int32_t* ids) {
    std::vector<int> routes(block.layer->experts);
    for (int route = 0; route < block.routes(); ++route) {
        if (ids[route] < 0 || ids[route] >= block.layer->experts) throw std::runtime_error("a router chose no expert");
        ++routes[ids[route]];
    }
    return routes;
}

Redirection::Redirection(const Block& block, std::vector<Tensor>& weights, Tensor& ids) {
    const auto redirect = [this](Tensor*& source, Tensor* to) {
        saved_.emplace_back(&source, std::exchange(source, to));
    };
    saved_.reserve(2 * weights.size());
    for (size_t index = 0; index < weights.size(); ++index) {
        redirect(block.products[index]->src[0], &weights[index]);
        redirect(block.products[index]->src[2], &ids);
    }
}

Redirection::~Redirection() {
    for (const auto& [source, original] : saved_) *source = original;
}

}  // namespace strata::gpu
