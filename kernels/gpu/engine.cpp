#include "gpu/engine.h"

namespace strata::gpu {

Engine::Engine(std::deque<Layer> layers, Budget budget, Backend* upload_stream, MakeDriver make_driver,
               FindResidence residence_of, const Settings& settings, Report& report)
    : compute_(upload_stream->graph_compute),
      residence_of_(std::move(residence_of)),
      settings_(settings),
      report_(report),
      cache_(std::move(layers), budget, upload_stream, make_driver, report),
      short_batches_(cache_, compute_, settings, report),
      long_batches_(cache_, compute_, report) {}

Layer* Engine::layer_of(const Tensor* node) {
    const Tensor* weights = node->src[0];
    const Residence residence = node->op == Op::MulMatId ? residence_of_(weights) : Residence::Elsewhere;
    if (residence == Residence::Elsewhere) return nullptr;
    Layer* layer = cache_.layer_of(weights);
    Stack* stack = layer ? &layer->stacks[layer->stack_of(weights)] : nullptr;
    if (!stack || weights->ne[2] != layer->experts || weights->nb[2] != stack->matrix_bytes) {
        throw std::runtime_error(std::string(weights->name) + " is not as the model's file describes it");
    }
    if (residence == Residence::Pinned && !stack->pinned) stack->pinned = static_cast<const uint8_t*>(weights->data);
    return layer;
}

std::vector<Block> Engine::blocks_in(const Graph& graph) {
    return find_blocks(graph, [this](const Tensor* node) { return layer_of(node); });
}

void Engine::optimize(Backend* backend, Graph& graph, const OptimizeParameters& parameters) {
    surveys_.erase(backend);
    if (backend == model_backend_) cache_.swapper().drain();  // the graph's inputs may be put where a swap is going
    for (const Block& block : blocks_in(graph)) {
        // A head reads every token of a prompt for the sake of its KV cache alone.
        if (block.layer->is_heads() && skip_if_unread(graph, block)) continue;
        reorder(graph, block);
        // This changes no lifetime, but it adds a node. ggml's allocator then plans a short batch afresh, at the start
        // of the buffer, where it would have kept the scattered places that it found for the longest.
        if (block.tokens() <= settings_.short_batch) parameters.keep_until(parameters.data, block.ids, block.nodes[0]);
    }
}

// Looks at the whole graph, since a long batch's last layer may have only the tokens whose logits are wanted.
bool Engine::is_long(const Graph& graph) const {
    bool found = false;
    visit_whole(graph, [&](const Tensor* tensor) {
        found |= tensor->op == Op::MulMatId && tensor->ne[2] > settings_.short_batch;
    });
    return found;
}

void Engine::share_compute_buffer(const Graph& graph, Buffer* buffer, bool long_batch) {
    const Span whole{static_cast<uint8_t*>(api().base_of(buffer)), api().size_of(buffer)};
    size_t extent = 0;
    visit_whole(graph, [&](const Tensor* tensor) {
        if (tensor->buffer != buffer || tensor->view_src) return;
        const size_t offset = static_cast<uint8_t*>(tensor->data) - whole.start;
        extent = std::max(extent, offset + api().room_for(buffer, tensor));
    });
    cache_.share(whole, extent, long_batch);
}

Engine::Split& Engine::split_of(Backend* backend, const Graph& graph) {
    Survey& survey = surveys_[backend];
    if (const auto known = survey.splits.find(graph.uid); graph.uid && known != survey.splits.end()) {
        return known->second;
    }
    Split split{blocks_in(graph), false, nullptr};
    if (!split.blocks.empty() && !model_backend_) model_backend_ = backend;
    // Even a part with no experts may write over slots.
    const auto has_memory = [](const Tensor* node) {
        return node->buffer && !node->view_src && api().usage_of(node->buffer) == Usage::Compute;
    };
    Tensor** const end = graph.nodes + graph.n_nodes;
    if (Tensor** node = std::find_if(graph.nodes, end, has_memory); !survey.is_done && node != end) {
        survey.is_long = is_long(graph);
        if (backend == model_backend_) share_compute_buffer(graph, (*node)->buffer, survey.is_long);
        survey.is_done = backend == model_backend_ || !split.blocks.empty();
    }
    const auto can_copy = [&](const Block& block) { return HostBlock::can_copy(graph, block); };
    const bool is_divisible = std::all_of(split.blocks.begin(), split.blocks.end(), can_copy);
    const bool is_heads = !split.blocks.empty() && split.blocks[0].layer->is_heads();
    if (is_heads && !is_divisible) throw std::runtime_error("the draft head's experts can't be divided; try --spec 0");
    split.is_staged = !is_heads && (survey.is_long || !is_divisible);
    if (!split.blocks.empty()) api().synchronize(backend);  // which also makes ggml create its stream
    return survey.splits[graph.uid] = std::move(split);
}

Status Engine::compute(Backend* backend, Graph& graph) {
    Split& split = split_of(backend, graph);
    if (split.blocks.empty()) return compute_(backend, &graph);
    if (split.is_staged) {
        long_batches_.run(backend, graph, split.blocks);
    } else {
        if (!split.program || split.program->layout != cache_.layout()) {
            split.program = short_batches_.compile(graph, split.blocks);
        }
        short_batches_.run(backend, graph, *split.program);
    }
    if (report_.failure) cache_.forget_all();
    return Status::Success;
}

void Engine::forget(Backend* backend) {
    surveys_.erase(backend);
    if (backend != model_backend_) return;
    model_backend_ = nullptr;
    cache_.share({}, 0, false);
}

}  // namespace strata::gpu
