#include "gpu/engine.h"

#include <cmath>

namespace strata::gpu {
namespace {

// ggml's allocator keeps its last plan for any graph that has as many nodes and fits into it. A batch would then lie
// scattered where a longer one did, over slots, and its addresses would depend on what came before, so that no
// recording could be found again. A number of extra nodes that goes with the batch's size has each planned afresh.
int extra_nodes_for(int tokens) {
    constexpr int kLongest = 1 << 15, kMostToldApart = 64, kLongSizes = 20;
    if (tokens <= kMostToldApart) return kLongSizes + tokens;
    return 1 + int(2 * std::log2(double(kLongest) / std::min(tokens, kLongest)));
}

}  // namespace

Engine::Engine(std::deque<Layer> layers, Budget budget, Backend* upload_stream, MakeDriver make_driver,
               FindResidence residence_of, PinnedBuffers& pinned, HostExperts& host, const Settings& settings,
               Report& report)
    : compute_(upload_stream->graph_compute),
      residence_of_(std::move(residence_of)),
      settings_(settings),
      report_(report),
      cache_(std::move(layers), budget, upload_stream, make_driver, pinned, host, report),
      host_(pinned, settings, report),
      short_batches_(cache_, host_, launcher_, compute_, settings, report),
      staged_batches_(cache_, host_, launcher_, compute_, settings, report) {}

Layer* Engine::layer_of(const Tensor* node) {
    const Tensor* weights = node->src[0];
    const Residence residence = node->op == Op::MulMatId ? residence_of_(weights) : Residence::Elsewhere;
    if (residence == Residence::Elsewhere) return nullptr;
    Layer* layer = cache_.layer_of(weights);
    Stack* stack = layer ? &layer->stacks[layer->stack_of(weights)] : nullptr;
    if (!stack || weights->ne[2] != layer->experts || weights->nb[2] != stack->matrix_bytes) {
        throw std::runtime_error(std::string(weights->name) + " is not as the model's file describes it");
    }
    stack->name_says = ggml::expert_name(weights);
    stack->memory = residence == Residence::Mapped ? nullptr : static_cast<const uint8_t*>(weights->data);
    stack->is_pinned = residence == Residence::Pinned;
    return layer;
}

std::vector<Block> Engine::blocks_in(const Graph& graph) {
    return find_blocks(graph, [this](const Tensor* node) { return layer_of(node); });
}

void Engine::drop_survey(Backend* backend) {
    const std::lock_guard lock(surveys_mutex_);
    surveys_.erase(backend);
}

void Engine::optimize(Backend* backend, Graph& graph, const OptimizeParameters& parameters) {
    drop_survey(backend);
    if (backend == model_backend_) cache_.swapper().drain();  // the graph's inputs may be put where a swap is going
    const std::vector<Block> blocks = blocks_in(graph);
    if (blocks.empty()) return;
    for (const Block& block : blocks) {
        // A head reads every token of a prompt for the sake of its KV cache alone.
        if (!(block.layer->is_heads() && skip_if_unread(graph, block))) reorder(graph, block);
    }
    // Weights are never freed, so keeping them changes nothing but the number of nodes.
    for (int index = 0; index < std::min(extra_nodes_for(blocks[0].tokens()), graph.n_nodes); ++index) {
        parameters.keep_until(parameters.data, blocks[0].products[0]->src[0], graph.nodes[index]);
    }
}

// Looks at the whole graph, since a long batch's last layer may have only the tokens whose logits are wanted.
bool Engine::is_long(const Graph& graph) const {
    const Layer& layer = cache_.layers().front();
    const int longest = settings_.force_odd_to_cpu ? kLongestShortBatch
                                                   : longest_short_batch(settings_.speeds, layer.slots, layer.used);
    bool found = false;
    visit_whole(graph, [&](const Tensor* tensor) { found |= tensor->op == Op::MulMatId && tensor->ne[2] > longest; });
    return found;
}

void Engine::share_compute_buffer(const Graph& graph, Buffer* buffer, bool is_staged) {
    const Span whole{static_cast<uint8_t*>(api().base_of(buffer)), api().size_of(buffer)};
    size_t extent = 0;
    visit_whole(graph, [&](const Tensor* tensor) {
        if (tensor->buffer != buffer || tensor->view_src) return;
        const size_t offset = static_cast<uint8_t*>(tensor->data) - whole.start;
        extent = std::max(extent, offset + api().room_for(buffer, tensor));
    });
    cache_.share(whole, extent, is_staged);
}

// Null for a graph that the engine has nothing to do with.
Engine::Split* Engine::split_of(Backend* backend, const Graph& graph) {
    std::unique_lock lock(surveys_mutex_);
    Survey& survey = surveys_[backend];
    lock.unlock();
    if (const auto known = survey.splits.find(graph.uid); graph.uid && known != survey.splits.end()) {
        return &known->second;
    }
    Split split{blocks_in(graph), false, nullptr};
    if (split.blocks.empty() && backend != model_backend_) return nullptr;
    if (!model_backend_) model_backend_ = backend;
    // Even a part with no experts may write over slots.
    const auto has_memory = [](const Tensor* node) {
        return node->buffer && !node->view_src && api().usage_of(node->buffer) == Usage::Compute;
    };
    Tensor** const end = graph.nodes + graph.n_nodes;
    if (Tensor** node = std::find_if(graph.nodes, end, has_memory); !survey.is_done && node != end) {
        survey.is_long = is_long(graph);
        if (backend == model_backend_) share_compute_buffer(graph, (*node)->buffer, survey.is_long);
        survey.is_done = true;
    }
    const auto can_copy = [&](const Block& block) { return HostBlock::can_copy(graph, block, cache_.pinned()); };
    const bool is_heads = !split.blocks.empty() && split.blocks[0].layer->is_heads();
    split.is_staged = (survey.is_long && !is_heads) || !std::all_of(split.blocks.begin(), split.blocks.end(), can_copy);
    if (is_heads && split.is_staged)
        throw std::runtime_error("the draft head's experts can't be divided; try --spec 0");
    if (!split.blocks.empty()) api().synchronize(backend);  // which also makes ggml create its stream
    return &(survey.splits[graph.uid] = std::move(split));
}

void Engine::run(Backend* backend, const Graph& graph, Split& split) {
    if (split.is_staged) return staged_batches_.run(backend, graph, split.blocks);
    if (!split.program || split.program->layout != cache_.layout()) {
        split.program = short_batches_.compile(backend, graph, split.blocks);
    }
    short_batches_.run(backend, graph, *split.program);
}

Status Engine::compute(Backend* backend, Graph& graph) {
    Split* split = split_of(backend, graph);
    if (!split || split->blocks.empty()) return compute_(backend, &graph);
    try {
        run(backend, graph, *split);
    } catch (...) {
        cache_.forget_all();
        throw;
    }
    if (report_.failure) cache_.forget_all();
    return Status::Success;
}

void Engine::forget(Backend* backend) {
    drop_survey(backend);
    short_batches_.forget(backend);
    if (backend != model_backend_) return;
    model_backend_ = nullptr;
    cache_.swapper().drain();
    cache_.share({}, 0, false);
}

}  // namespace strata::gpu
