#include "gpu/host_block.h"

namespace strata::gpu {
namespace {

bool is_constant(const Tensor* tensor) { return api().usage_of(tensor->buffer) == Usage::Weights; }

// What the block reads that was computed outside it, but for the ids.
std::vector<const Tensor*> inputs_of(const Block& block) {
    std::vector<const Tensor*> inputs;
    for (const Tensor* node : block.nodes) {
        for (const Tensor* source : node->src) {
            if (!source || source == block.ids || block.has(source) || is_constant(source)) continue;
            if (std::find(inputs.begin(), inputs.end(), source) == inputs.end()) inputs.push_back(source);
        }
    }
    return inputs;
}

template <class Tensors>
size_t room_for(const Tensors& tensors) {
    size_t bytes = 0;
    for (const Tensor* tensor : tensors) bytes += aligned(api().bytes_of(tensor));
    return bytes;
}

}  // namespace

void* HostMemory::constant(const Tensor* tensor) {
    if (tensor->buffer->buft->is_host && tensor->buffer->buft->is_host(tensor->buffer->buft)) return tensor->data;
    const Tensor* whole = tensor->view_src ? tensor->view_src : tensor;  // which lives as long as the model
    std::vector<uint8_t>& bytes = constants_[whole];
    if (bytes.empty()) {
        bytes.resize(api().bytes_of(whole));
        api().download(whole, bytes.data(), 0, bytes.size());
    }
    return bytes.data() + tensor->view_offs;
}

bool HostBlock::can_copy(const Graph& graph, const Block& block) {
    if (!block.closed || block.used() * block.tokens() > kMostRoutes || block.used() > block.layer->used) return false;
    const Tensor* result = block.nodes.back();
    const bool has_a_row_for_each_route = result->type == ggml::Type::F32 && !result->view_src &&
                                          result->ne[1] == block.used() && result->ne[2] == block.tokens();
    // Only these two take an id of -1, and a view of anything else would be written to in place.
    const auto is_safe = [&](const Tensor* node) {
        const bool reads_ids = std::count(std::begin(node->src), std::end(node->src), block.ids);
        return (!reads_ids || node->op == Op::MulMatId || node->op == Op::AddId) &&
               (!node->view_src || block.has(node->view_src));
    };
    const std::vector<const Tensor*> inputs = inputs_of(block);
    Tensor **const first = graph.nodes + block.first, **const last = graph.nodes + block.last;
    return has_a_row_for_each_route && block.ids->nb[0] == sizeof(int32_t) && inputs.size() <= kMostInputs &&
           std::all_of(block.nodes.begin(), block.nodes.end(), is_safe) &&
           std::find_first_of(first, last, inputs.begin(), inputs.end()) == last;
}

Tensor* HostBlock::add(const Tensor* original, void* data, bool is_leaf) {
    Tensor& copy = copies_[original] = *original;
    copy.buffer = pinned_->buffer();
    copy.data = data;
    copy.extra = nullptr;
    if (!is_leaf) return &copy;
    copy.op = Op::None;
    copy.view_src = nullptr;
    copy.view_offs = 0;
    std::fill(std::begin(copy.src), std::end(copy.src), nullptr);
    return &copy;
}

HostBlock::HostBlock(const Block& block, HostMemory& memory) {
    const std::vector<const Tensor*> inputs = inputs_of(block);
    const size_t result_bytes = aligned(api().bytes_of(block.nodes.back()));
    pinned_ = memory.pinned_.at_least(result_bytes + room_for(inputs));
    if (const size_t bytes = room_for(block.nodes); bytes > memory.scratch_bytes_) {
        memory.scratch_.reset(new uint8_t[bytes]);  // a fused block never touches it
        memory.scratch_bytes_ = bytes;
    }
    scratch_ = memory.scratch_;

    Tensor* ids = add(block.ids, memory.ids(), true);
    ids->nb[1] = block.used() * sizeof(int32_t);
    ids->nb[2] = ids->nb[3] = ids->nb[1] * block.tokens();
    uint8_t* place = pinned_->data() + result_bytes;
    for (const Tensor* input : inputs) {
        add(input, place, true);
        inputs_.push_back({static_cast<const uint8_t*>(input->data), place, api().bytes_of(input)});
        place += aligned(inputs_.back().bytes);
    }
    place = scratch_.get();
    for (const Tensor* node : block.nodes) {
        Tensor* copy = nodes_.emplace_back(add(node, place, false));
        place += aligned(api().bytes_of(node));
        for (Tensor*& source : copy->src) {
            if (source) source = copies_.count(source) ? &copies_[source] : add(source, memory.constant(source), true);
        }
        if (!node->view_src) continue;
        copy->view_src = &copies_[node->view_src];
        copy->data = static_cast<uint8_t*>(copy->view_src->data) + copy->view_offs;
    }
    nodes_.back()->data = pinned_->data();
    nodes_.back()->flags |= ggml::kFlagOutput;
    graph_.nodes = nodes_.data();
    graph_.size = graph_.n_nodes = int(nodes_.size());
    count_uses();
}

// Nodes are fused only where the graph says that nothing else reads them.
void HostBlock::count_uses() {
    const size_t size = 2 * copies_.size() + 1;
    keys_.resize(size), use_counts_.resize(size), used_.resize(size / 32 + 1);
    graph_.visited_hash_set = {size, used_.data(), keys_.data()};
    graph_.use_counts = use_counts_.data();
    for (auto& [original, copy] : copies_) {
        const size_t slot = hash_slot(graph_.visited_hash_set, &copy);
        keys_[slot] = &copy;
        used_[slot / 32] |= 1u << slot % 32;
    }
    for (const Tensor* node : nodes_) {
        for (const Tensor* source : node->src) {
            if (source) ++use_counts_[hash_slot(graph_.visited_hash_set, source)];
        }
    }
}

}  // namespace strata::gpu
