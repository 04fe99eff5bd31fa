#include "gpu/long_batch.h"

namespace strata::gpu {
namespace {

size_t moves_bytes(const Block& block) { return aligned(block.layer->experts * sizeof(Move)); }

size_t notes_bytes(const Block& block) {
    return moves_bytes(block) + aligned(block.used() * block.tokens() * sizeof(int32_t));
}

}  // namespace

LongBatches::LongBatches(Cache& cache, Compute compute, Report& report)
    : cache_(cache), compute_(compute), report_(report), notes_(cache.device()) {
    while (stages_.size() < 2) stages_.push_back({nullptr, Marker(cache.device()), Marker(cache.device())});
}

void LongBatches::upload(const Layer& layer, Stage& stage) {
    std::vector<Move> absent;
    for (int expert = 0; expert < layer.experts; ++expert) {
        if (layer.table.slot_of(expert) < 0) absent.push_back({expert, expert});
    }
    Uploader& uploader = cache_.uploader();
    stage.vacated.hold(uploader.stream());
    report_.fail(ggml::read_failure(uploader.start(layer, absent, stage.place, layer.experts)));
    stage.uploaded.place(uploader.stream());
    cache_.driver().is_idle(uploader.stream());
}

void LongBatches::compute_block(Backend* backend, const Graph& graph, const Block& block, Stage& stage,
                                uint8_t* notes) {
    const Layer& layer = *block.layer;
    Move* moves = reinterpret_cast<Move*>(notes);
    Gather gather{layer.mover_to(stage.place, layer.experts), moves, 0, layer.experts};
    std::copy_n(layer.mover_to(layer.start, layer.slots).to, kMostStacks, gather.mover.from);
    for (int expert = 0; expert < layer.experts; ++expert) {
        if (const int slot = layer.table.slot_of(expert); slot >= 0) moves[gather.count++] = {slot, expert};
    }
    Driver& driver = cache_.driver();
    driver.launch(backend, gather);
    driver.launch(backend, Post{{},
                                static_cast<const int32_t*>(block.ids->data),
                                reinterpret_cast<int32_t*>(notes + moves_bytes(block)),
                                int(block.ids->nb[1] / sizeof(int32_t)),
                                block.used(),
                                block.tokens(),
                                {}});
    stage.uploaded.hold(backend);
    std::vector<Tensor> staged;
    for (const Tensor* product : block.products) {
        staged.push_back(layer.stand_in(product->src[0], cache_.buffer(), stage.place, layer.experts));
    }
    const Redirection to_stage(block, staged, nullptr);
    run_piece(compute_, backend, graph, {block.first, block.last + 1, 0});
    stage.vacated.place(backend);
    driver.is_idle(backend);
}

// A prompt's routes count in the ranking, so the slots that its batch overwrote are refilled with its experts.
void LongBatches::count(const Block& block, const uint8_t* notes) {
    Layer& layer = *block.layer;
    const int32_t* ids = reinterpret_cast<const int32_t*>(notes + moves_bytes(block));
    std::vector<int> routes(layer.experts);
    for (int route = 0; route < block.used() * block.tokens(); ++route) {
        if (ids[route] >= 0 && ids[route] < layer.experts) ++routes[ids[route]];
    }
    layer.table.note(routes, block.tokens());
    for (int expert = 0; expert < layer.experts; ++expert) {
        report_.count_routes(layer.number, layer.experts, expert, routes[expert], layer.table.slot_of(expert) >= 0);
    }
    report_.count(kStagedBlocks);
}

void LongBatches::run(Backend* backend, const Graph& graph, const std::vector<Block>& blocks) {
    const std::vector<uint8_t*> places = cache_.claim_staging();
    const size_t depth = places.size();
    for (size_t index = 0; index < depth; ++index) stages_[index].place = places[index];
    std::vector<size_t> offsets{0};
    for (const Block& block : blocks) {
        block.layer->table.list_arrivals();
        offsets.push_back(offsets.back() + notes_bytes(block));
    }
    const std::shared_ptr<Memory> notes = notes_.at_least(offsets.back());

    // An upload from the file keeps this thread busy, so the GPU is given its work first.
    int next = 0;
    for (size_t turn = 0; turn < blocks.size(); ++turn) {
        run_piece(compute_, backend, graph, {next, blocks[turn].first, 0});
        upload(*blocks[turn].layer, stages_[turn % depth]);
        compute_block(backend, graph, blocks[turn], stages_[turn % depth], notes->data() + offsets[turn]);
        next = blocks[turn].last + 1;
    }
    run_piece(compute_, backend, graph, {next, graph.n_nodes, 0});
    api().synchronize(backend);
    for (size_t turn = 0; turn < blocks.size(); ++turn) count(blocks[turn], notes->data() + offsets[turn]);
}

}  // namespace strata::gpu
