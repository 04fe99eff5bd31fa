#include "gpu/host_block.h"

#include "ggml/host.h"
#include "ggml/state.h"
#include "ggml/tensors.h"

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

bool is_divisible(const Graph& graph, const Block& block) {
    if (!block.closed) return false;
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

void pack(Tensor& tensor, int routes, size_t row_stride) {
    tensor.ne[1] = 1, tensor.ne[2] = routes;
    tensor.nb[1] = tensor.nb[2] = row_stride;
    tensor.nb[3] = row_stride * routes;
}

Backend* cpu_backend() {
    Device* cpu = ggml::host().device_by_type(ggml::DeviceType::Cpu);
    return cpu->init_backend(cpu, nullptr);
}

}  // namespace

HostRunner::HostRunner(const PinnedBuffers& pinned, const Settings& settings, Report& report)
    : pinned_(pinned), settings_(settings), report_(report), executor_(cpu_backend()), ids_(kMostRoutes) {}

void HostRunner::compute(const HostBlock& block, const Layer& layer, int experts, int routes) {
    const uint64_t start = nanoseconds();
    executor_.set_threads(settings_.threads);
    if (executor_.compute(block.graph(), ggml::state().thread_pool) != Status::Success) throw std::bad_alloc();
    if (report_.meter) report_.meter->note_cpu(nanoseconds() - start, layer.expert_bytes(), experts, routes);
}

void* HostRunner::constant(const Tensor* tensor) {
    if (tensor->buffer->buft->is_host && tensor->buffer->buft->is_host(tensor->buffer->buft)) return tensor->data;
    const Tensor* whole = tensor->view_src ? tensor->view_src : tensor;  // which lives as long as the model
    std::vector<uint8_t>& bytes = constants_[whole];
    if (bytes.empty()) {
        bytes.resize(api().bytes_of(whole));
        api().download(whole, bytes.data(), 0, bytes.size());
    }
    return bytes.data() + tensor->view_offs;
}

bool HostBlock::can_copy(const Graph& graph, const Block& block, const PinnedBuffers& pinned) {
    const size_t bytes = aligned(api().bytes_of(block.nodes.back())) + room_for(inputs_of(block));
    const bool fits = block.routes() <= kMostRoutes && block.used() <= block.layer->used && bytes <= pinned.rows.size;
    return fits && is_divisible(graph, block);
}

int HostBlock::most_packed_routes(const Graph& graph, const Block& block, const PinnedBuffers& pinned) {
    const auto has_token_rows = [&](const Tensor* tensor) {
        return ggml::has_float_rows(tensor) && tensor->ne[2] == block.tokens() && tensor->ne[3] == 1;
    };
    const auto is_plain_input = [&](const Tensor* input) {
        return has_token_rows(input) && (input->ne[1] == 1 || input->ne[1] == block.used());
    };
    const auto is_plain_node = [&](const Tensor* node) {
        return has_token_rows(node) && node->ne[1] == block.used() && node->nb[2] == node->nb[1] * block.used() &&
               node->view_offs < node->nb[1];
    };
    const std::vector<const Tensor*> inputs = inputs_of(block);
    if (!is_divisible(graph, block) || !std::all_of(inputs.begin(), inputs.end(), is_plain_input) ||
        !std::all_of(block.nodes.begin(), block.nodes.end(), is_plain_node)) {
        return 0;
    }
    size_t route_bytes = block.nodes.back()->nb[1];
    for (const Tensor* input : inputs) route_bytes += input->ne[0] * sizeof(float);
    const size_t room = pinned.rows.size - (1 + inputs.size()) * aligned(1);
    return int(std::min<size_t>(room / route_bytes, kMostRoutes));
}

Tensor* HostBlock::add(const Tensor* original, void* data, bool is_leaf) {
    Tensor& copy = copies_[original] = *original;
    copy.buffer = buffer_;
    copy.data = data;
    copy.extra = nullptr;
    if (!is_leaf) return &copy;
    copy.op = Op::None;
    copy.view_src = nullptr;
    copy.view_offs = 0;
    std::fill(std::begin(copy.src), std::end(copy.src), nullptr);
    return &copy;
}

HostBlock::HostBlock(const Block& block, HostRunner& runner, std::optional<int> packed_routes)
    : buffer_(runner.pinned_.buffer()), rows_(runner.pinned_.rows.start) {
    for (const Tensor* node : block.nodes) {
        Tensor* copy = nodes_.emplace_back(add(node, nullptr, false));
        if (packed_routes) pack(*copy, *packed_routes, node->nb[1]);
    }
    if (const size_t bytes = room_for(nodes_); bytes > runner.scratch_bytes_) {
        runner.scratch_.reset(new uint8_t[bytes]);  // a fused block never touches it
        runner.scratch_bytes_ = bytes;
    }
    scratch_ = runner.scratch_;

    Tensor* ids = add(block.ids, runner.ids(), true);
    if (packed_routes) ids->ne[0] = 1, ids->ne[1] = *packed_routes;
    ids->nb[1] = ids->ne[0] * sizeof(int32_t);
    ids->nb[2] = ids->nb[3] = ids->nb[1] * ids->ne[1];
    uint8_t* place = rows_ + aligned(api().bytes_of(nodes_.back()));
    for (const Tensor* input : inputs_of(block)) {
        Tensor* copy = add(input, place, true);
        if (packed_routes) pack(*copy, *packed_routes, input->ne[0] * sizeof(float));
        inputs_.push_back({input, place});
        place += aligned(api().bytes_of(copy));
    }
    place = scratch_.get();
    for (Tensor* copy : nodes_) {
        copy->data = place;
        place += aligned(api().bytes_of(copy));
        for (Tensor*& source : copy->src) {
            if (source) source = copies_.count(source) ? &copies_[source] : add(source, runner.constant(source), true);
        }
        if (!copy->view_src) continue;
        copy->view_src = &copies_[copy->view_src];
        copy->data = static_cast<uint8_t*>(copy->view_src->data) + copy->view_offs;
    }
    nodes_.back()->data = rows_;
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
