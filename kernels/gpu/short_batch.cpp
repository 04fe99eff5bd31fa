#include "gpu/short_batch.h"

#include <utility>

#include "ggml/host.h"
#include "ggml/state.h"

namespace strata::gpu {
namespace {

Piece new_piece(int first, int end) {
    static uint64_t uid = uint64_t(1) << 63;  // ggml counts its own from 1
    return {first, end, ++uid};
}

Backend* cpu_backend() {
    Device* cpu = ggml::host().device_by_type(ggml::DeviceType::Cpu);
    return cpu->init_backend(cpu, nullptr);
}

}  // namespace

ShortBatches::ShortBatches(Cache& cache, Compute compute, const Settings& settings, Report& report)
    : cache_(cache),
      compute_(compute),
      settings_(settings),
      report_(report),
      mailbox_memory_(Memory::pinned(cache.device(), sizeof(Mailbox))),
      routes_(Memory::on_device(cache.device(), sizeof(Routes))),
      mailbox_(*new (mailbox_memory_.data()) Mailbox{}),
      host_memory_(cache.device()),
      executor_(cpu_backend()) {
    routes_.clear({routes_.data(), sizeof(Routes)});
}

std::unique_ptr<ShortBatches::Program> ShortBatches::compile(const Graph& graph, const std::vector<Block>& blocks) {
    auto program = std::make_unique<Program>();
    int next = 0;
    for (const Block& block : blocks) {
        Step& step = program->steps.emplace_back(block, host_memory_);
        for (const Tensor* product : block.products) {
            step.slots.push_back(
                block.layer->stand_in(product->src[0], cache_.buffer(), block.layer->start, block.layer->slots));
        }
        step.ids = routes_.bytes_at({routes_.data(), block.used() * block.tokens() * sizeof(int32_t)});
        step.ids.type = ggml::Type::I32;
        step.ids.ne[0] = block.used(), step.ids.ne[1] = block.tokens();
        step.ids.nb[0] = sizeof(int32_t), step.ids.nb[1] = block.used() * sizeof(int32_t);
        step.before = new_piece(next, block.first);
        next = first_reader(graph, block, &block == &blocks.back() ? graph.n_nodes : (&block + 1)->first);
        step.during = new_piece(block.first, next);
        program->layers.push_back(block.layer);
    }
    program->after = new_piece(next, graph.n_nodes);
    program->layout = cache_.layout();
    return program;
}

int ShortBatches::most_fetches(const Block& block) const {
    if (!block.layer->is_pinned()) return 0;
    const int routes = block.used() * block.tokens();
    return std::min({int(std::ceil(settings_.fetch_share * float(routes))), block.layer->slots, kMostFetches});
}

// A kernel may wait only so long. Where the CPU could rightly need longer, the launcher does the waiting.
bool ShortBatches::may_take_long(const Block& block) const {
    return settings_.on_disk || block.tokens() > (block.layer->is_pinned() ? 16 : 4);
}

void ShortBatches::launch(Backend* backend, const Graph& graph, Step& step, uint32_t number) {
    Driver& driver = cache_.driver();
    const Block& block = step.block;
    const Layer& layer = *block.layer;
    const Exchange exchange{&mailbox_, routes_.data<Routes>(), number, driver.patience()};
    const Tensor *ids = block.ids, *result = block.nodes.back();
    const int used = block.used(), tokens = block.tokens(), stride = int(ids->nb[1] / sizeof(int32_t));

    driver.is_idle(backend);  // Windows holds launches back until it is asked
    run_piece(compute_, backend, graph, step.before);
    Post post{exchange, static_cast<const int32_t*>(ids->data), mailbox_.ids, stride, used, tokens, {}};
    std::copy(step.host.inputs().begin(), step.host.inputs().end(), post.inputs);
    driver.launch(backend, post);
    driver.launch(backend,
                  Fetch{exchange, layer.mover_to(layer.start, layer.slots), most_fetches(block), used, tokens});
    {
        const Redirection to_slots(block, step.slots, &step.ids);
        run_piece(compute_, backend, graph, step.during);
    }
    if (may_take_long(block)) await_host(backend, number, false);
    driver.launch(backend, Collect{exchange, step.host.rows(), static_cast<uint8_t*>(result->data), result->nb[1],
                                   used * tokens});
}

// On the launcher's thread: sleeps until the CPU has answered block `number`. It polls the GPU meanwhile, which throws
// if that has failed. With `until_idle`, it also returns once the GPU's stream has finished.
void ShortBatches::await_host(Backend* backend, uint32_t number, bool until_idle) {
    const auto is_past = [&] { return int32_t(progress_ - number) >= 0; };
    while (!(cache_.driver().is_idle(backend) && until_idle)) {
        std::unique_lock lock(mutex_);
        if (progressed_.wait_for(lock, std::chrono::milliseconds(100), is_past)) return;
    }
}

void ShortBatches::note_progress(uint32_t number) {
    {
        const std::lock_guard lock(mutex_);
        progress_ = number;
    }
    progressed_.notify_one();
}

void ShortBatches::feed(Backend* backend, const Graph& graph, Program& program, uint32_t number) {
    try {
        for (Step& step : program.steps) launch(backend, graph, step, ++number);
        run_piece(compute_, backend, graph, program.after);
        await_host(backend, number, true);
    } catch (...) {
        stream_ended_ = true;
        throw;
    }
    stream_ended_ = true;
}

bool ShortBatches::await_post(uint32_t number) {
    for (const uint64_t start = nanoseconds();; rest(nanoseconds() - start)) {
        const bool hopeless = stream_ended_ || shows(&mailbox_.late, 1);
        if (shows(&mailbox_.posted, number)) return true;
        if (hopeless) return false;
    }
}

std::vector<Move> ShortBatches::order(const Block& block, uint32_t number) {
    Layer& layer = *block.layer;
    const int used = block.used(), tokens = block.tokens();
    int32_t* ids = host_memory_.ids();
    std::copy_n(mailbox_.ids, used * tokens, ids);
    std::vector<int>& routes = routes_by_expert_;
    routes.assign(layer.experts, 0);
    for (int route = 0; route < used * tokens; ++route) {
        if (ids[route] < 0 || ids[route] >= layer.experts) throw std::runtime_error("a router chose no expert");
        ++routes[ids[route]];
    }
    auto orders = layer.table.plan(routes, tokens, {settings_.fetch_share, most_fetches(block), settings_.swaps, used});
    Move* const unused = std::copy(orders.fetches.begin(), orders.fetches.end(), mailbox_.fetches);
    std::fill(unused, std::end(mailbox_.fetches), Move{0, -1});
    std::transform(ids, ids + used * tokens, mailbox_.slots, [&](int expert) {
        return settings_.force_odd_to_cpu && expert % 2 ? -1 : layer.table.slot_of(expert);
    });
    layer.table.fill_gaps(mailbox_.slots, used, tokens);
    release(&mailbox_.ordered, number);
    cache_.swapper().add(layer, orders.swaps);
    return std::move(orders.fetches);
}

// Counts the GPU's routes, and takes them out of the CPU's ids. Returns whether any are left.
bool ShortBatches::withhold(const Block& block, const std::vector<Move>& fetches) {
    const Layer& layer = *block.layer;
    report_.count(kFetches, fetches.size());
    report_.count(kBytes, fetches.size() * layer.expert_bytes());
    bool any_left = false;
    for (int route = 0; route < block.used() * block.tokens(); ++route) {
        any_left |= mailbox_.slots[route] < 0;
        if (mailbox_.slots[route] < 0) continue;
        const int expert = std::exchange(host_memory_.ids()[route], -1);
        const bool hit = std::none_of(fetches.begin(), fetches.end(), [=](Move fetch) { return fetch.from == expert; });
        report_.count_routes(layer.number, layer.experts, expert, 1, hit);
    }
    return any_left;
}

void ShortBatches::answer(const Program& program, uint32_t number) {
    executor_.set_threads(settings_.threads);
    for (const Step& step : program.steps) {
        if (!await_post(++number)) {
            // `run` reports a GPU that gave up waiting.
            if (!shows(&mailbox_.late, 1)) report_.fail({Code::Broken, "the GPU stopped answering"});
            return;
        }
        const bool any_on_cpu = withhold(step.block, order(step.block, number));
        if (any_on_cpu && executor_.compute(step.host.graph(), ggml::state().thread_pool) != Status::Success) {
            throw std::bad_alloc();
        }
        release(&mailbox_.answered, number);
        if (may_take_long(step.block)) note_progress(number);
    }
}

void ShortBatches::run(Backend* backend, const Graph& graph, Program& program) {
    cache_.refill(program.layers);
    const uint32_t before = blocks_run_;
    blocks_run_ += uint32_t(program.steps.size());
    stream_ended_ = false;
    std::future<void> feeding = launcher_.start([&] { feed(backend, graph, program, before); });
    try {
        answer(program, before);
    } catch (const std::exception&) {  // the GPU then gives up waiting, and runs to the end
        const Failure failure = ggml::current_failure();
        report_.fail({failure.code, "the CPU could not compute its experts: " + failure.reason});
    }
    note_progress(blocks_run_);
    feeding.get();
    api().synchronize(backend);
    if (!shows(&mailbox_.late, 1)) return;
    report_.fail({Code::Late, "the CPU took so long over its experts that the GPU gave up waiting"});
    release(&mailbox_.late, 0);
    routes_.clear({routes_.data(), sizeof(Routes)});
}

}  // namespace strata::gpu
