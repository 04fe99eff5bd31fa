#include "gpu/staged_batch.h"

#include <utility>

namespace strata::gpu {
namespace {

// Lists the copies of one expert within the GPU, and returns where the list now ends.
Copy* list_expert(Copy* next, const Stacks& from, int from_place, const Stacks& to, int to_place) {
    for (size_t stack = 0; stack < from.layer->stacks.size(); ++stack) {
        *next++ = {from.matrix(stack, from_place), to.matrix(stack, to_place), from.layer->stacks[stack].matrix_bytes};
    }
    return next;
}

// By expert, or -1.
std::vector<int> places_of(const std::vector<Move>& moves, int experts) {
    std::vector<int> places(experts, -1);
    for (const Move move : moves) places[move.expert] = move.to;
    return places;
}

}  // namespace

StagedBatches::StagedBatches(Cache& cache, HostRunner& host, Launcher& launcher, Compute compute,
                             const Settings& settings, Report& report)
    : cache_(cache),
      pinned_(cache.pinned()),
      host_(host),
      launcher_(launcher),
      settings_(settings),
      report_(report),
      pieces_(compute),
      places_(Memory::on_device(cache.device(), pinned_.sizes.batch_routes * sizeof(int32_t))),
      uploaded_(cache.device()),
      gathered_(cache.device()),
      packed_(cache.device()) {}

// The best-ranked absent experts, as many as are worth uploading ahead.
std::vector<int> StagedBatches::guess(const Block& block, bool may_read_disk) const {
    const Layer& layer = *block.layer;
    std::vector<int> experts;
    std::vector<Whereabouts> whereabouts;
    for (const int expert : layer.table.absent()) {
        const Whereabouts where = cache_.host().whereabouts(layer, expert);
        if (where == Whereabouts::OnDisk && !may_read_disk) continue;
        experts.push_back(expert);
        whereabouts.push_back(where);
    }
    experts.resize(count_guesses(whereabouts, settings_.speeds, layer.expert_bytes(), block.tokens(), block.used()));
    return experts;
}

// `taken` is the stage of the block before. A wrong guess that is read from disk would hold up the right ones, so none
// is made unless the batch is long enough for all.
StagedBatches::Landing StagedBatches::plan_landing(const Block& block, Span taken) {
    const Layer& layer = *block.layer;
    const size_t whole_layer = layer.bytes_for(layer.experts), absent = layer.table.absent().size();
    Landing landing;
    std::optional<Span> room;
    if (settings_.force_whole_layers || (absent && guess(block, true).size() == absent)) {
        room = cache_.find_room(whole_layer, taken);
    }
    landing.is_stage = room.has_value();
    const int capacity = landing.is_stage ? layer.experts : int(guess(block, false).size());
    if (!landing.is_stage) {
        room = capacity ? cache_.find_room(layer.bytes_for(capacity), taken) : std::nullopt;
        if (!room || !cache_.find_room(whole_layer, *room)) return {};  // any stage must still fit beside it
    }
    cache_.evict(*room);
    std::vector<int> experts = landing.is_stage ? layer.table.absent() : guess(block, false);
    experts.resize(std::min<size_t>(experts.size(), capacity));
    std::sort(experts.begin(), experts.end());  // neighbours are then copied together
    landing.stacks = {&layer, room->start, capacity};
    for (const int expert : experts) landing.guesses.push_back({expert, int(landing.guesses.size())});
    return landing;
}

// On the launcher's thread.
void StagedBatches::upload(const Stacks& target, const std::vector<Transfer>& transfers) {
    cache_.uploader().add(target, transfers);
    if (const Failure failure = cache_.uploader().finish()) upload_failure_ = failure;
}

// The last Gather may still be reading the memory that the guesses go to.
void StagedBatches::start_landing(const Landing& landing) {
    if (landing.guesses.empty()) return;
    report_.count(kGuesses, landing.guesses.size());
    landing_ = launcher_.start(
        [this, stacks = landing.stacks, guesses = cache_.host().transfers(*landing.stacks.layer, landing.guesses)] {
            Uploader& uploader = cache_.uploader();
            gathered_.hold(uploader.stream());
            upload(stacks, guesses);
            cache_.driver().is_idle(uploader.stream());
        });
}

// The CPU is given only experts that are in RAM, so the disk tier's slots don't change during the batch.
StagedBatches::Stage StagedBatches::divide(const Block& block, const std::vector<int>& routes, const Landing& landing,
                                           int most_cpu_routes) const {
    const Layer& layer = *block.layer;
    const std::vector<int> landed = places_of(landing.guesses, layer.experts);
    std::vector<Miss> misses;
    std::vector<int> in_vram;
    for (int expert = 0; expert < layer.experts; ++expert) {
        if (!routes[expert]) continue;
        const Whereabouts where = cache_.host().whereabouts(layer, expert);
        const bool is_forced =
            settings_.sends_to_cpu(expert) && where != Whereabouts::OnDisk && block.routes() <= most_cpu_routes;
        if (is_forced || (landed[expert] < 0 && layer.table.slot_of(expert) < 0)) {
            misses.push_back({expert, routes[expert], where, is_forced});
        } else {
            in_vram.push_back(expert);
        }
    }
    Division division = divide_staged(misses, settings_.speeds, most_cpu_routes);
    std::sort(division.uploaded.begin(), division.uploaded.end());

    Stage stage;
    stage.computed = std::move(division.computed);
    stage.places.assign(layer.experts, -1);
    stage.count = landing.is_stage ? int(landing.guesses.size()) : 0;
    for (const int expert : division.uploaded) stage.uploads.push_back({expert, stage.places[expert] = stage.count++});
    for (const int expert : in_vram)
        stage.places[expert] = landing.is_stage && landed[expert] >= 0 ? landed[expert] : stage.count++;
    return stage;
}

StagedBatches::Stage StagedBatches::plan_stage(const Graph& graph, const Block& block, const std::vector<int>& routes,
                                               const Landing& landing) {
    const Layer& layer = *block.layer;
    const int most_cpu_routes = HostBlock::most_packed_routes(graph, block, pinned_);
    report_.count(kUndividedBlocks, !most_cpu_routes);
    for (;;) {
        Stage stage = divide(block, routes, landing, most_cpu_routes);
        if (landing.is_stage) {
            stage.stacks = landing.stacks;
            return stage;
        }
        const int capacity = std::max(stage.count, block.used());
        const Span room = cache_.find_room(layer.bytes_for(capacity), landing.stacks.span()).value();
        const bool had_slots = layer.filled;
        cache_.evict(room);
        stage.stacks = {&layer, room.start, capacity};
        if (layer.filled == had_slots) return stage;  // or else the room has cost this very layer its hits
    }
}

void StagedBatches::list_routes(const Block& block, Stage& stage) {
    for (int route = 0; route < block.routes(); ++route) {
        const int expert = pinned_.ids[route];
        pinned_.places[route] = stage.places[expert];
        if (stage.places[expert] >= 0) continue;
        host_.ids()[stage.cpu_routes] = expert;
        pinned_.cpu_routes[stage.cpu_routes++] = route;
    }
    fill_gaps(pinned_.places, block.used(), block.tokens(), [](int) { return true; });
    for (int index = 0; index < stage.cpu_routes; ++index) {
        int32_t& place = pinned_.places[pinned_.cpu_routes[index]];
        place = ~place;
    }
}

// A token's stand-ins need as many places as it has routes. Those that no expert takes are zeros, as is the padding.
void StagedBatches::list_gathers(const Block& block, const Landing& landing, Stage& stage) {
    const Layer& layer = *block.layer;
    const std::vector<int> landed = places_of(landing.guesses, layer.experts);
    Copy* next = pinned_.gathers;
    for (int expert = 0; expert < layer.experts; ++expert) {
        const int place = stage.places[expert], slot = layer.table.slot_of(expert);
        if (place < 0) continue;
        if (slot >= 0) next = list_expert(next, slots_of(layer), slot, stage.stacks, place);
        if (landed[expert] >= 0 && !landing.is_stage)
            next = list_expert(next, landing.stacks, landed[expert], stage.stacks, place);
    }
    const int empty_places = std::max(block.used() - stage.count, 0);
    for (size_t stack = 0; stack < layer.stacks.size(); ++stack) {
        *next++ = {nullptr, stage.stacks.matrix(stack, stage.count),
                   empty_places * layer.stacks[stack].matrix_bytes + kPadding};
    }
    stage.count += empty_places;
    *next++ = {reinterpret_cast<const uint8_t*>(pinned_.places), places_.data(), block.routes() * sizeof(int32_t)};
    stage.gathers = int(next - pinned_.gathers);
}

// A prompt's busiest experts are in VRAM now, so the slots can have them without the bus.
void StagedBatches::list_adoptions(Layer& layer, Stage& stage) {
    std::vector<int> newcomers;
    for (int expert = 0; expert < layer.experts; ++expert) {
        if (stage.places[expert] >= 0 && layer.table.slot_of(expert) < 0) newcomers.push_back(expert);
    }
    Copy* next = pinned_.adoptions;
    for (const Move move : layer.table.adopt(newcomers)) {
        next = list_expert(next, stage.stacks, stage.places[move.expert], slots_of(layer), move.to);
    }
    stage.adoptions = int(next - pinned_.adoptions);
}

// The CPU's kernels count their own routes.
void StagedBatches::count(const Layer& layer, const std::vector<int>& routes, const Stage& stage) {
    for (int expert = 0; expert < layer.experts; ++expert) {
        if (stage.places[expert] < 0) continue;
        report_.count_routes(layer.number, layer.experts, expert, routes[expert], layer.table.slot_of(expert) >= 0);
    }
    report_.count(kFetches, stage.uploads.size());
    report_.count(kStagedBlocks);
}

// On the launcher's thread, since an upload of what isn't pinned keeps it busy.
void StagedBatches::launch_products(Backend* backend, const Graph& graph, const Block& block, Piece piece,
                                    const Stage& stage, const std::vector<Transfer>& uploads) {
    Driver& driver = cache_.driver();
    Uploader& uploader = cache_.uploader();
    const auto follow_uploads = [&] {
        uploaded_.place(uploader.stream());
        driver.is_idle(uploader.stream());  // Windows holds launches back until the stream is asked about
        uploaded_.hold(backend);
    };
    follow_uploads();
    driver.launch(backend, Gather{pinned_.gathers, stage.gathers});
    gathered_.place(backend);
    driver.is_idle(backend);
    upload(stage.stacks, uploads);
    follow_uploads();
    if (stage.adoptions) driver.launch(backend, Gather{pinned_.adoptions, stage.adoptions});
    std::vector<Tensor> weights = block.weights_in(stage.stacks, stage.count, cache_.buffer());
    Tensor ids = places_.as_ids(block.used(), block.tokens());
    const Redirection to_stage(block, weights, ids);
    pieces_.launch(backend, graph, piece);
    driver.is_idle(backend);
}

void StagedBatches::pack_rows(Backend* backend, const Block& block, const Tensor* tensor, uint8_t* packed, int routes,
                              bool unpacks) {
    const size_t route_stride = tensor->ne[1] == 1 ? 0 : tensor->nb[1];
    cache_.driver().launch(backend, Pack{pinned_.cpu_routes, routes, block.used(), static_cast<uint8_t*>(tensor->data),
                                         tensor->nb[2], route_stride, packed, tensor->ne[0] * sizeof(float), unpacks});
}

void StagedBatches::run_blocks(Backend* backend, const Graph& graph, const std::vector<Block>& blocks) {
    Landing landing = plan_landing(blocks[0], {});
    start_landing(landing);
    int next = 0;
    for (const Block& block : blocks) {
        Layer& layer = *block.layer;
        const Block* following = &block == &blocks.back() ? nullptr : &block + 1;
        if (block.routes() > pinned_.sizes.batch_routes) throw std::runtime_error("a batch is longer than was planned");

        const uint64_t start = nanoseconds();
        pieces_.launch(backend, graph, {next, block.first});
        cache_.driver().launch(backend, Post{{},
                                             static_cast<const int32_t*>(block.ids->data),
                                             pinned_.ids,
                                             block.id_stride(),
                                             block.used(),
                                             block.tokens(),
                                             {}});
        api().synchronize(backend);
        if (report_.meter) report_.meter->note_gpu(nanoseconds() - start, block.tokens());

        const std::vector<int> routes = count_routes(block, pinned_.ids);
        report_.routes.note(block.ids, pinned_.ids);
        if (!report_.meter) layer.table.note(routes, block.tokens());
        Stage stage = plan_stage(graph, block, routes, landing);
        count(layer, routes, stage);
        list_routes(block, stage);
        list_gathers(block, landing, stage);
        if (following)
            landing = plan_landing(*following, stage.stacks.span());  // first: it may take this layer's slots
        list_adoptions(layer, stage);

        std::optional<HostBlock> on_cpu;
        if (stage.cpu_routes) {
            for (const HostBlock::Input input : on_cpu.emplace(block, host_, stage.cpu_routes).inputs()) {
                pack_rows(backend, block, input.original, input.copy, stage.cpu_routes, false);
            }
            packed_.place(backend);
        }
        next = first_reader(graph, block, following ? following->first : graph.n_nodes);
        std::future<void> guesses = std::move(landing_);
        std::future<void> products = launcher_.start(
            [this, backend, &graph, &block, next, stage, uploads = cache_.host().transfers(layer, stage.uploads)] {
                launch_products(backend, graph, block, {block.first, next}, stage, uploads);
            });
        if (following) start_landing(landing);
        if (on_cpu) {
            packed_.await();
            host_.compute(*on_cpu, layer, int(stage.computed.size()), stage.cpu_routes);
        }
        if (guesses.valid()) guesses.get();
        products.get();
        if (on_cpu) pack_rows(backend, block, block.nodes.back(), on_cpu->rows(), stage.cpu_routes, true);
    }
    pieces_.launch(backend, graph, {next, graph.n_nodes});
    api().synchronize(backend);
}

void StagedBatches::run(Backend* backend, const Graph& graph, const std::vector<Block>& blocks) {
    cache_.swapper().drain();
    for (const Block& block : blocks) block.layer->table.list_arrivals();
    try {
        run_blocks(backend, graph, blocks);
    } catch (...) {  // nothing may go on using the graph or the borrowed room
        launcher_.start([] {}).wait();
        api().synchronize(cache_.uploader().stream());
        api().synchronize(backend);
        landing_ = {};  // or the disk tier would wait for ever for the slots that it has lent
        upload_failure_ = {};
        throw;
    }
    report_.fail(std::exchange(upload_failure_, {}));
}

}  // namespace strata::gpu
