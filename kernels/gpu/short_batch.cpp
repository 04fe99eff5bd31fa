#include "gpu/short_batch.h"

#include <utility>

namespace strata::gpu {
namespace {

// Experts that are only mapped may have been paged out.
int most_tokens_without_a_cut(const Layer& layer) {
    const auto is_in_memory = [](const Stack& stack) { return stack.memory; };
    return HostExperts::is_tiered(layer) || std::all_of(layer.stacks.begin(), layer.stacks.end(), is_in_memory) ? 16
                                                                                                                : 4;
}

}  // namespace

ShortBatches::ShortBatches(Cache& cache, HostRunner& host, Launcher& launcher, Compute compute,
                           const Settings& settings, Report& report)
    : cache_(cache),
      host_(host),
      launcher_(launcher),
      settings_(settings),
      report_(report),
      mailbox_(*cache.pinned().mailbox),
      routes_(Memory::on_device(cache.device(), sizeof(Routes))),
      pieces_(compute),
      replays_(cache.layers().size()) {
    routes_.clear({routes_.data(), sizeof(Routes)});
}

std::unique_ptr<ShortBatches::Program> ShortBatches::compile(Backend* backend, const Graph& graph,
                                                             const std::vector<Block>& blocks) {
    static uint64_t last_uid = uint64_t(1) << 63;  // ggml counts its own from 1
    auto program = std::make_unique<Program>();
    int next = 0;
    for (const Block& block : blocks) {
        const Layer& layer = *block.layer;
        Step& step = program->steps.emplace_back(block, host_);
        step.slots = block.weights_in(slots_of(layer), layer.slots, cache_.buffer());
        step.ids = routes_.as_ids(block.used(), block.tokens());
        step.before = {next, block.first};
        next = first_reader(graph, block, &block == &blocks.back() ? graph.n_nodes : (&block + 1)->first);
        step.during = {block.first, next};
        step.most_fetches =
            cache_.host().has_any_pinned(layer) ? std::min({block.routes(), layer.slots, kMostFetches}) : 0;
        step.is_large = block.tokens() > most_tokens_without_a_cut(layer);
        step.ends_segment = step.is_large || HostExperts::is_tiered(layer);
        program->layers.push_back(block.layer);
    }
    program->after = {next, graph.n_nodes};
    program->layout = cache_.layout();
    program->uid = ++last_uid;
    if (cache_.driver().can_record(backend, graph)) program->signature = mixed(signature_of(graph), program->layout);
    return program;
}

// Launches from the Collect of block `number`, or from the start if that is 0, up to the next Collect or the end.
void ShortBatches::launch_after(Backend* backend, const Graph& graph, Program& program, uint32_t number) {
    Driver& driver = cache_.driver();
    const auto exchange = [&](uint32_t block) {
        return Exchange{&mailbox_, routes_.data<Routes>(), block, driver.patience()};
    };
    const auto run = [&](Piece piece) {
        if (program.signature) return pieces_.launch(backend, graph, piece);
        pieces_.launch_or_replay(backend, graph, piece, program.uid);
    };
    if (number > 0) {
        const Step& last = program.steps[number - 1];
        const Tensor* result = last.block.nodes.back();
        driver.launch(backend, Collect{exchange(number), last.host.rows(), static_cast<uint8_t*>(result->data),
                                       result->nb[1], last.block.routes()});
    }
    if (number == program.steps.size()) return run(program.after);

    Step& step = program.steps[number];
    const Block& block = step.block;
    run(step.before);
    Post post{exchange(number + 1),
              static_cast<const int32_t*>(block.ids->data),
              mailbox_.ids,
              block.id_stride(),
              block.used(),
              block.tokens(),
              {}};
    std::transform(step.host.inputs().begin(), step.host.inputs().end(), post.inputs, [](HostBlock::Input input) {
        return Copy{static_cast<const uint8_t*>(input.original->data), input.copy, api().bytes_of(input.original)};
    });
    driver.launch(backend, post);
    driver.launch(backend, Fetch{exchange(number + 1), step.most_fetches, block.used(), block.tokens()});
    const Redirection to_slots(block, step.slots, step.ids);
    run(step.during);
}

// Sleeps until the calling thread has let block `number` go. It asks after the GPU only when that has posted nothing
// for a second, which throws if it has failed.
void ShortBatches::await_host(Backend* backend, uint32_t number) {
    for (;;) {
        const uint32_t heard = heard_;
        std::unique_lock lock(mutex_);
        if (progressed_.wait_for(lock, std::chrono::seconds(1), [&] { return progress_ >= number; })) return;
        lock.unlock();
        if (heard == heard_ && cache_.driver().is_idle(backend)) ran_dry_at_ = number;
    }
}

void ShortBatches::feed(Backend* backend, const Graph& graph, Program& program) {
    Driver& driver = cache_.driver();
    const uint32_t blocks = uint32_t(program.steps.size());
    Replays::Segments* segments = nullptr;
    if (program.signature)
        segments = replays_.find(backend, *program.signature, program.steps[0].block.tokens(), blocks);
    for (uint32_t index = 0, first = 0, end; first <= blocks; ++index, first = end) {
        end = first + 1;
        while (end <= blocks && !program.steps[end - 1].ends_segment) ++end;
        if (segments && segments->size() == index) {
            segments->push_back(driver.record(backend, [&] {
                for (uint32_t number = first; number < end; ++number) launch_after(backend, graph, program, number);
            }));
            report_.count(kRecordings, bool(segments->back()));
            if (!segments->back())
                api().log(kWarningLevel, "The GPU has no room to record a step, so it runs more slowly.\n");
        }
        await_host(backend, first);
        // Windows holds launches back until the stream is asked about.
        if (const Recording* recording = segments ? (*segments)[index].get() : nullptr) {
            driver.replay(backend, *recording);
            driver.is_idle(backend);
            report_.count(kReplays);
            continue;
        }
        for (uint32_t number = first; number < end; ++number) {
            launch_after(backend, graph, program, number);
            driver.is_idle(backend);
        }
    }
    await_host(backend, blocks);
}

void ShortBatches::let_launch(uint32_t number) {
    {
        const std::lock_guard lock(mutex_);
        progress_ = number;
    }
    progressed_.notify_one();
}

bool ShortBatches::await_post(uint32_t number) {
    for (const uint64_t start = nanoseconds();; rest(nanoseconds() - start)) {
        const bool hopeless = ran_dry_at_ >= number || shows(&mailbox_.late, 1);
        if (shows(&mailbox_.posted, number)) return true;
        if (hopeless) return false;
    }
}

ShortBatches::Orders ShortBatches::order(const Step& step, uint32_t number) {
    const Block& block = step.block;
    Layer& layer = *block.layer;
    SlotTable& table = layer.table;
    const HostExperts& experts = cache_.host();
    int32_t* ids = host_.ids();
    std::copy_n(mailbox_.ids, block.routes(), ids);
    Orders orders{count_routes(block, ids), {}, {}, false};
    report_.routes.note(block.ids, ids);
    table.list_arrivals();
    if (!report_.meter) table.note(orders.routes, block.tokens());

    std::vector<Miss> misses;
    const auto add_miss = [&](int expert, bool stays_on_cpu) {
        misses.push_back({expert, orders.routes[expert], experts.whereabouts(layer, expert), stays_on_cpu});
        orders.reads_disk |= misses.back().where == Whereabouts::OnDisk;
    };
    for (const int expert : table.misses(orders.routes)) {
        if (!settings_.sends_to_cpu(expert)) add_miss(expert, table.is_arriving(expert));
    }
    for (int expert = 0; settings_.force_odd_to_cpu && expert < layer.experts; ++expert) {
        if (orders.routes[expert] && settings_.sends_to_cpu(expert)) add_miss(expert, true);
    }
    fetches_.clear();
    const bool can_fetch = experts.can_hold_during(layer, int(misses.size()));
    const int most_fetches = can_fetch ? std::min(step.most_fetches, table.spare_slots(orders.routes)) : 0;
    orders.division = divide_short(misses, settings_.speeds, most_fetches);
    fetches_ = experts.transfers(layer, table.fetch(orders.division.uploaded, orders.routes));
    // Before the stand-ins are chosen, since those need `used` slots that are not mid-swap.
    const int most_swaps = std::min(settings_.swaps, layer.slots - block.used());
    orders.swaps = table.swap_in(orders.division.computed, orders.routes, most_swaps);

    Copy* next = mailbox_.fetches;
    for (const Transfer& fetch : fetches_) {
        for (const Transfer::Part& part : fetch.parts)
            *next++ = {part.on_bus, fetch.target_of(part, slots_of(layer)), part.bytes};
    }
    std::fill(next, mailbox_.fetches + step.most_fetches * kMostStacks, Copy{});
    std::transform(ids, ids + block.routes(), mailbox_.slots,
                   [&](int expert) { return settings_.sends_to_cpu(expert) ? -1 : table.slot_of(expert); });
    fill_gaps(mailbox_.slots, block.used(), block.tokens(), [&](int slot) { return table.is_steady(slot); });
    release(&mailbox_.ordered, number);
    return orders;
}

// Counts the GPU's routes, and takes them out of the CPU's ids. Returns how many are left.
int ShortBatches::withhold(const Block& block, const Orders& orders) {
    const Layer& layer = *block.layer;
    const std::vector<int>& fetched = orders.division.uploaded;
    report_.count(kFetches, fetched.size());
    report_.count(kBytes, fetched.size() * layer.expert_bytes());
    int left = block.routes();
    for (int route = 0; route < block.routes(); ++route) {
        if (mailbox_.slots[route] < 0) continue;
        const int expert = std::exchange(host_.ids()[route], -1);
        report_.count_routes(layer.number, layer.experts, expert, 1,
                             !std::count(fetched.begin(), fetched.end(), expert));
        --left;
    }
    return left;
}

// False if the GPU left a block unposted.
bool ShortBatches::answer(const Program& program) {
    uint32_t number = 0;
    for (const Step& step : program.steps) {
        if (!await_post(++number)) return false;
        heard_ = number;
        Layer& layer = *step.block.layer;
        const Orders orders = order(step, number);
        const std::vector<int>& computed = orders.division.computed;
        const bool holds_launcher = orders.reads_disk || (step.is_large && !computed.empty());
        if (step.ends_segment && !holds_launcher) let_launch(number);
        if (const int routes = withhold(step.block, orders))
            host_.compute(step.host, layer, int(computed.size()), routes);
        release(&mailbox_.answered, number);
        if (holds_launcher) {
            let_launch(number);
            report_.count(kHolds);
        }
        cache_.swapper().add(layer, cache_.host().transfers(layer, orders.swaps));  // the disk tier has them by now
    }
    return true;
}

void ShortBatches::run(Backend* backend, const Graph& graph, Program& program) {
    cache_.refill(program.layers);
    for (uint32_t* number : {&mailbox_.posted, &mailbox_.ordered, &mailbox_.answered, &mailbox_.late})
        release(number, 0);
    progress_ = heard_ = ran_dry_at_ = 0;
    std::future<void> feeding = launcher_.start([&] {
        try {
            feed(backend, graph, program);
        } catch (...) {
            ran_dry_at_ = UINT32_MAX;
            throw;
        }
    });
    bool is_answered = false;
    try {
        is_answered = answer(program);
    } catch (const std::exception&) {  // the GPU then gives up waiting, and runs to the end
        const Failure failure = ggml::current_failure();
        report_.fail({failure.code, "the CPU could not compute its experts: " + failure.reason});
    }
    let_launch(uint32_t(program.steps.size()));
    const std::vector<Transfer> last_fetches = std::exchange(fetches_, {});
    feeding.wait();
    api().synchronize(backend);  // even after a failure, since the next step reuses the mailbox
    const bool was_late = shows(&mailbox_.late, 1);
    if (was_late) routes_.clear({routes_.data(), sizeof(Routes)});

    // Only the first failure is kept, so causes go before their effects.
    feeding.get();
    if (was_late) report_.fail({Code::Late, "the CPU took so long over its experts that the GPU gave up waiting"});
    if (!is_answered) report_.fail({Code::Broken, "the GPU stopped answering"});
}

}  // namespace strata::gpu
