// The disk tier, against the same block computed from RAM, and against the bytes of its file.
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "tests/support.h"
#include "tiers/counters.h"
#include "tiers/tiered_job.h"

namespace strata::tests {
namespace {

constexpr int kExperts = 12, kSlots = 3, kOutputs = 37, kLayers = 3;

struct StoredModel {
    std::string path =
        (std::filesystem::temp_directory_path() / ("strata-" + std::to_string(std::random_device()()))).string();
    std::vector<RandomWeights> stacks;  // by layer, then role
    tiers::Catalog catalog;
    size_t bytes = 0;
    std::string whole;

    StoredModel(Type gate_up, Type down) {
        const int columns = columns_for(gate_up, 1), width = columns_for(down, 1);
        std::ofstream file(path, std::ios::binary);
        file << "a header of 32 bytes, not a page";
        stacks.reserve(kLayers * cpu::kRoles);
        for (int layer = 0; layer < kLayers; ++layer) {
            for (int role = 0; role < cpu::kRoles; ++role) {
                const bool last = role == cpu::kDown;
                const RandomWeights& made =
                    stacks.emplace_back(last ? down : gate_up, cpu::best_instructions(), last ? kOutputs : width,
                                        last ? width : columns, kExperts);
                const cpu::Weights& view = made.view;
                catalog[layer].experts = kExperts;
                catalog[layer].stacks[role] = {path,      uint64_t(file.tellp()), view.expert_bytes, view.kernel->type,
                                               view.rows, view.columns,           view.row_bytes};
                file.write(reinterpret_cast<const char*>(made.bytes.data()), made.bytes.size());
                bytes += made.bytes.size();
            }
        }
    }
    ~StoredModel() { std::filesystem::remove(path); }

    // Room for a little over one layer's experts, with each matrix padded to pages.
    size_t disk_budget() const { return (bytes + kLayers * kExperts * 6 * tiers::kPage) / kLayers; }

    // Until `mend`, reads past `size` fail.
    void cut(size_t size) {
        std::stringstream text;
        text << std::ifstream(path, std::ios::binary).rdbuf();
        whole = text.str();
        std::filesystem::resize_file(path, size);
    }

    void mend() { std::fstream(path, std::ios::binary | std::ios::in | std::ios::out) << std::exchange(whole, {}); }
};

// Routes to experts [first, first + span), or to -1. Returns the error against RAM; 0 means the very same bits.
double run_batch(StoredModel& model, const tiers::Tiers& tiers, int layer, int tokens, int first, int span,
                 bool summed) {
    cpu::ExpertBlock block{};
    block.gate = {model.stacks[layer * cpu::kRoles].view, cpu::kGate};
    block.up = {model.stacks[layer * cpu::kRoles + 1].view, cpu::kUp};
    block.down = {model.stacks[layer * cpu::kRoles + 2].view, cpu::kDown};
    std::vector<float> inputs = random_floats(tokens * block.gate.columns), weights = random_floats(tokens * kSlots);
    std::vector<float> bias = random_floats(kExperts * kOutputs, 0.01f);
    std::vector<int32_t> ids(tokens * kSlots);
    for (int32_t& id : ids)
        id = &id != ids.data() && generator() % 8 == 0 ? -1 : int(first + generator() % span) % kExperts;
    block.activation = cpu::Activation::swiglu({1, INFINITY, 0});
    block.vectors = &cpu::vector_ops();
    block.experts = kExperts;
    block.slots = kSlots;
    block.tokens = tokens;
    block.inputs = {inputs.data(), block.gate.columns * sizeof(float)};
    block.ids = {ids.data(), kSlots * sizeof(int32_t)};
    if (summed) block.router_weights = {weights.data(), kSlots * sizeof(float), sizeof(float)};
    if (summed) block.down.bias = {bias.data(), kOutputs * sizeof(float)};
    std::vector<float> expected(tokens * kOutputs * (summed ? 1 : kSlots), NAN), results = expected;
    block.outputs = {expected.data(), expected.size() / tokens * sizeof(float), kOutputs * sizeof(float)};
    cpu::ExpertJob plain(block, 1);
    run_job(plain, 1);
    block.outputs.data = results.data();
    block.gate.data = block.up.data = block.down.data = reinterpret_cast<const uint8_t*>(ids.data());
    tiers::TieredJob tiered(block, layer, tiers, 3);
    run_job(tiered, 3);
    return relative_error(results, {expected.begin(), expected.end()});
}

uint64_t take(tiers::Counter counter) { return tiers::counters[counter].exchange(0); }

void check_disk_tier(bool use_system_queue) {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    tiers::Tiers tiers{std::make_unique<tiers::DiskTier>(model.catalog, model.disk_budget(), use_system_queue)};
    for (int step = 0; step < 60; ++step) {
        const int tokens = step % 10 == 9 ? 50 : 1 + step % 4;
        check(run_batch(model, tiers, step % kLayers, tokens, 0, kExperts, step % 3) == 0,
              "disk tier changes the result");
    }
    check(take(tiers::kDiskMisses) > kLayers * kExperts, "a budget this small must read experts more than once");
    for (int step = 0; step < 60; ++step) run_batch(model, tiers, 0, 1, 4, 2, true);
    check(take(tiers::kDiskMisses) <= 12, "two busy experts should come to stay in RAM");
    model.cut(64);
    run_batch(model, tiers, 1, 40, 0, kExperts, true);
    check(tiers.disk->take_error().find("cut short") != std::string::npos, "a failed read is reported");
    model.mend();
    check(run_batch(model, tiers, 1, 40, 0, kExperts, true) == 0 && tiers.disk->take_error().empty(),
          "a failed read leaves nothing behind");
}

// The routers are random, so most guesses are wrong.
void check_reading_ahead(bool use_system_queue) {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    tiers::Tiers tiers{std::make_unique<tiers::DiskTier>(model.catalog, model.disk_budget(), use_system_queue)};
    const RandomWeights router(Type::F32, cpu::best_instructions(), kExperts, model.stacks[0].view.columns);
    const std::vector<float> norm(router.view.columns, 0);
    tiers.routers.try_emplace(1, router.view, norm.data());
    tiers.input_norms[0] = norm.data();
    take(tiers::kForeseenMisses);
    for (int step = 0; step < 300; ++step) {
        check(run_batch(model, tiers, step % kLayers, 2, 0, kExperts, step % 3) == 0, "a guess changes the result");
    }
    check(take(tiers::kForeseenMisses) > 0, "some guesses are right by chance");
}

void check_forecast_depth() {
    tiers::ForecastDepth hopeless, slow, perfect;
    int wrong_guesses = 0, wrong_on_a_slow_disk = 0;
    for (int batch = 0; batch < 1000; ++batch) {
        wrong_guesses += hopeless.depth();
        hopeless.note_batch(4, hopeless.depth(), false, 10);
        perfect.note_batch(4, 0, false, 10);
        wrong_on_a_slow_disk += slow.depth();
        slow.note_batch(4, slow.depth(), true, 10);
    }
    check(wrong_guesses < 0.2 * 4000, "guesses that are always wrong add under a fifth to the reads");
    check(wrong_on_a_slow_disk < 0.05 * 4000, "they add little where the disk is behind");
    check(perfect.depth() == 10, "guesses that are always right are all read");
    for (int batch = 0; batch < 200; ++batch) perfect.note_batch(0, 0, false, 10);
    check(perfect.depth() == 0, "there is no guessing while nothing misses");
}

void check_warm_start() {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    const tiers::Tiers tiers{std::make_unique<tiers::DiskTier>(model.catalog, model.disk_budget())};
    take(tiers::kDiskBytes), take(tiers::kDiskMisses);
    tiers.disk->warm(1, std::vector<float>(kExperts, -1));
    check(take(tiers::kDiskBytes) == 0, "experts that are on a GPU are not read at start");
    tiers.disk->warm(0, {0, 0, 0, -1, 0, -1, 0, 0, 7, 1, 2, 0});
    check(run_batch(model, tiers, 0, 8, 8, 3, true) == 0, "a warm start changes the result");
    check(take(tiers::kDiskMisses) == 0, "the experts read at start are hits");
}

// Whether the tier gives an expert's own bytes for these roles.
bool serves(tiers::DiskTier& disk, const StoredModel& model, int layer, const std::vector<int>& routes, int roles) {
    bool right = true;
    for (int expert = 0; expert < kExperts; ++expert) {
        for (int role = 0; routes[expert] && role < cpu::kRoles; ++role) {
            if (!(roles >> role & 1)) continue;
            const cpu::Weights& weights = model.stacks[layer * cpu::kRoles + role].view;
            disk.wait(expert, role);
            right &= !std::memcmp(disk.matrix(expert, role), weights.at(expert, 0), weights.expert_bytes);
        }
    }
    return right;
}

std::vector<int> only(int first, int count, int value) {
    std::vector<int> by_expert(kExperts);
    std::fill_n(by_expert.begin() + first, count, value);
    return by_expert;
}

// A layer doesn't run in every step: the last is skipped in a part of a prompt that has no outputs.
void check_guess_evicted_by_another() {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    tiers::DiskTier disk(model.catalog, model.disk_budget());
    for (const int first : {0, kExperts / 2}) {
        disk.begin(0, only(0, 1, 1), 1, kSlots);
        disk.read_ahead(1, only(first, kExperts / 2, tiers::kRead));
    }
    disk.begin(1, only(0, 1, 1), 1, kSlots);
    disk.fetch();
    check(serves(disk, model, 1, only(0, 1, 1), tiers::kAllRoles), "a guess that was evicted is read again");
}

std::vector<int> random_choices(int most) {
    const unsigned one_in = 1 + generator() % 6;
    std::vector<int> by_expert(kExperts);
    for (int& value : by_expert) value = generator() % one_in ? 0 : 1 + generator() % most;
    return by_expert;
}

// One layer's batch: whole, a product at a time, or given up part of the way through.
bool run_random_layer(tiers::DiskTier& disk, const StoredModel& model) {
    const int layer = generator() % kLayers, tokens = 1 + generator() % 40;
    const std::vector<int> routes = random_choices(3);
    std::vector<int> parts = {tiers::kAllRoles};
    if (generator() % 3 == 0) parts = {1 << cpu::kUp, 1 << cpu::kGate, 1 << cpu::kDown};
    if (generator() % 8 == 0) parts = {1 << cpu::kGate};
    bool right = true;
    for (const int roles : parts) {
        disk.begin(layer, routes, tokens, kSlots, roles);
        disk.fetch();
        while (generator() % 2) disk.read_ahead((layer + 1) % kLayers, random_choices(tiers::kRead));
        right &= serves(disk, model, layer, routes, roles);
    }
    return right;
}

// Under random routes, guesses, evictions and failed reads, a step either reports an error or reads the right bytes.
void check_against_the_file(bool use_system_queue, double share) {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    tiers::DiskTier disk(model.catalog, size_t(model.disk_budget() * share), use_system_queue);
    int failures = 0, since_damage = 100;
    for (int step = 0; step < 300; ++step, ++since_damage) {
        const bool damaged = generator() % 25 == 0;
        if (damaged) model.cut(generator() % model.bytes), since_damage = 0;
        bool right = true;
        for (int layers = 1 + generator() % 3; layers; --layers) right &= run_random_layer(disk, model);
        if (damaged) model.mend();
        const bool failed = !disk.take_error().empty();
        failures += failed;
        check(right || failed, "a route read another expert's bytes at step " + std::to_string(step));
        check(!failed || since_damage < 10, "a step failed long after the file was mended");
    }
    check(failures > 0, "some reads should have failed");
}

}  // namespace

void test_tiers() {
    for (const bool use_system_queue : {true, false}) {
        check_reading_ahead(use_system_queue);
        take(tiers::kDiskMisses);
        check_disk_tier(use_system_queue);
        for (const double share : {1.0, 1.3}) check_against_the_file(use_system_queue, share);
    }
    check_guess_evicted_by_another();
    check_forecast_depth();
    check_warm_start();
}

}  // namespace strata::tests
