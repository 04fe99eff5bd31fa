// The disk tier and the CUDA tier, against the same block computed from RAM.
#include <filesystem>
#include <fstream>
#include <sstream>

#include "cuda/cuda_tier.cu"
#include "tests/support.h"

namespace strata::tests {
namespace {

constexpr int kExperts = 12, kSlots = 3, kOutputs = 37, kLayers = 2;

struct StoredModel {
    std::string path =
        (std::filesystem::temp_directory_path() / ("strata-" + std::to_string(std::random_device()()))).string();
    std::vector<RandomWeights> stacks;  // by layer, then role
    tiers::Catalog catalog;
    size_t bytes = 0;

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

    // Room for the overflow area and about a third of the experts, with each matrix padded to pages.
    size_t disk_budget() const { return (bytes + kLayers * kExperts * 6 * tiers::kPage) * 2 / 3; }

    tiers::GpuSettings gpu_settings(double share, int swaps) const {
        tiers::GpuSettings settings{{}, {}, {}, swaps};
        for (int layer = 0; layer < kLayers; ++layer) {  // each on a device of its own
            settings.devices[layer] = layer;
            settings.budgets[layer] = size_t(share * bytes / kLayers);
            settings.profile[layer] = {0, 0, 0, 5, 0, 9, 0, 0, 7, 0, 0, 0};
        }
        return settings;
    }
};

// Routes to experts [first, first + span), or to -1. Returns the error against RAM; 0 means the very same bits.
double run_batch(StoredModel& model, const tiers::Tiers& tiers, int layer, int tokens, int first, int span,
                 bool summed) {
    cpu::ExpertBlock block{};
    block.gate = model.stacks[layer * cpu::kRoles].view;
    block.up = model.stacks[layer * cpu::kRoles + 1].view;
    block.down = model.stacks[layer * cpu::kRoles + 2].view;
    std::vector<float> inputs = random_floats(tokens * block.gate.columns), weights = random_floats(tokens * kSlots);
    std::vector<float> bias = random_floats(kExperts * kOutputs, 0.01f);
    std::vector<int32_t> ids(tokens * kSlots);
    for (int32_t& id : ids)
        id = &id != ids.data() && generator() % 8 == 0 ? -1 : int(first + generator() % span) % kExperts;
    block.gating = {1, INFINITY, 0};
    block.vectors = &cpu::vector_ops();
    block.experts = kExperts;
    block.slots = kSlots;
    block.tokens = tokens;
    block.inputs = {inputs.data(), block.gate.columns * sizeof(float)};
    block.ids = {ids.data(), kSlots * sizeof(int32_t)};
    if (summed) block.router_weights = {weights.data(), kSlots * sizeof(float), sizeof(float)};
    if (summed) block.down_bias = {bias.data(), kOutputs * sizeof(float)};
    std::vector<float> expected(tokens * kOutputs * (summed ? 1 : kSlots), NAN), results = expected;
    block.outputs = {expected.data(), expected.size() / tokens * sizeof(float), kOutputs * sizeof(float)};
    cpu::ExpertJob plain(block, 1);
    run_job(plain, 1);
    block.outputs.data = results.data();
    if (tiers.disk) block.gate.data = block.up.data = block.down.data = reinterpret_cast<const uint8_t*>(ids.data());
    tiers::TieredJob tiered(block, layer, tiers, 3);
    run_job(tiered, 3);
    return relative_error(results, {expected.begin(), expected.end()});
}

uint64_t take(tiers::Counter counter) { return tiers::counters[counter].exchange(0); }

void check_disk_tier(bool use_system_queue) {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    tiers::Tiers tiers{std::make_unique<tiers::DiskTier>(model.catalog, model.disk_budget(), use_system_queue),
                       nullptr};
    for (int step = 0; step < 60; ++step) {
        const int tokens = step % 10 == 9 ? 50 : 1 + step % 4;
        check(run_batch(model, tiers, step % kLayers, tokens, 0, kExperts, step % 3) == 0,
              "disk tier changes the result");
    }
    check(take(tiers::kDiskMisses) > kLayers * kExperts, "a budget this small must read experts more than once");
    for (int step = 0; step < 60; ++step) run_batch(model, tiers, 0, 1, 4, 2, true);
    check(take(tiers::kDiskMisses) <= 12, "two busy experts should come to stay in RAM");
    std::stringstream whole;
    whole << std::ifstream(model.path, std::ios::binary).rdbuf();
    std::filesystem::resize_file(model.path, 64);
    run_batch(model, tiers, 1, 40, 0, kExperts, true);
    check(tiers.disk->take_error().find("cut short") != std::string::npos, "a failed read is reported");
    std::ofstream(model.path, std::ios::binary) << whole.rdbuf();
    check(run_batch(model, tiers, 1, 40, 0, kExperts, true) == 0 && tiers.disk->take_error().empty(),
          "a failed read leaves nothing behind");
}

// The routers are random, so most guesses are wrong.
void check_reading_ahead(bool use_system_queue) {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    tiers::Tiers tiers{std::make_unique<tiers::DiskTier>(model.catalog, model.disk_budget(), use_system_queue),
                       nullptr};
    const RandomWeights router(Type::F32, cpu::best_instructions(), kExperts, model.stacks[0].view.columns);
    const std::vector<float> norm(router.view.columns, 0);
    tiers.routers = {{0, {router.view, norm.data()}}, {1, {router.view, norm.data()}}};
    take(tiers::kForeseenMisses);
    for (int step = 0; step < 400; ++step) {
        check(run_batch(model, tiers, step % kLayers, 2, 0, kExperts, step % 3) == 0, "a guess changes the result");
    }
    check(take(tiers::kForeseenMisses) > 0, "some guesses are right by chance");
}

void check_forecast_depth() {
    tiers::ForecastDepth hopeless, perfect;
    int wrong_guesses = 0;
    for (int batch = 0; batch < 1000; ++batch) {
        wrong_guesses += hopeless.depth();
        hopeless.note_batch(4, hopeless.depth(), 10);
        perfect.note_batch(4, 0, 10);
    }
    check(wrong_guesses < 0.03 * 4000, "guesses that are always wrong add little to the reads");
    check(perfect.depth() == 10, "guesses that are always right are all read");
    for (int batch = 0; batch < 200; ++batch) perfect.note_batch(0, 0, 10);
    check(perfect.depth() == 0, "there is no guessing while nothing misses");
}

void check_warm_start() {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    const tiers::Tiers tiers{std::make_unique<tiers::DiskTier>(model.catalog, model.disk_budget()),
                             tiers::open_gpu_tier(model.catalog, model.gpu_settings(0.3, 0))};
    take(tiers::kDiskBytes), take(tiers::kDiskMisses);
    tiers.warm(1, {0, 0, 0, 5, 0, 9, 0, 0, 7, 0, 0, 0});
    check(take(tiers::kDiskBytes) == 0, "experts that are unused, or on the GPU, are not read at start");
    tiers.warm(0, {0, 0, 0, 5, 0, 9, 0, 0, 7, 1, 2, 0});
    check(run_batch(model, tiers, 0, 8, 9, 2, true) == 0, "a warm start changes the result");
    check(take(tiers::kDiskMisses) == 0, "the experts read at start are hits");
}

void check_gpu_types() {
    for (const Type type : kTypes) {
        if (!cuda::has_kernel(type)) continue;
        StoredModel model(type, type);
        const tiers::Tiers tiers{nullptr, tiers::open_gpu_tier(model.catalog, model.gpu_settings(1.5, 0))};
        for (const int tokens : {1, 5}) {
            const double error = run_batch(model, tiers, 0, tokens, 0, kExperts, false);
            check(error > 0 && error < 0.03, name_of(type) + " on the GPU: error " + std::to_string(error));
        }
        // The unpacking itself must be exact.
        const RandomWeights& stack = model.stacks[0];
        cuda::Launch launch{};
        static cpu::Codebooks books;
        cpu::read_codebooks(books);
        launch.books = &books;
        const cuda::Matrix matrix{type, stack.view.rows, stack.view.columns, stack.view.row_bytes, 0};
        const std::vector<float> input = random_floats(matrix.columns);
        std::vector<float> results(matrix.rows);
        std::vector<double> expected;
        for (int row = 0; row < matrix.rows; ++row) {
            expected.push_back(stack.dot(0, row, input.data()));
            for (int lane = 0; lane < cuda::kLanes; ++lane) {
                results[row] += cuda::partial_dot<false>(launch, matrix, stack.bytes.data(), row, lane, input.data());
            }
        }
        check(relative_error(results, expected) < 1e-5, name_of(type) + " unpacks wrongly on the GPU");
    }
}

void check_swaps_racing_compute() {
    StoredModel model(Type::Q8_0, Type::Q2_0);
    tiers::Tiers tiers{std::make_unique<tiers::DiskTier>(model.catalog, model.disk_budget()),
                       tiers::open_gpu_tier(model.catalog, model.gpu_settings(0.45, 2))};
    take(tiers::kGpuRoutes), take(tiers::kGpuSwaps), take(tiers::kDiskRoutes);
    run_batch(model, tiers, 0, 1, 5, 1, false);
    check(take(tiers::kGpuRoutes) > 0 && take(tiers::kDiskRoutes) == 0,
          "the profile's busiest expert starts on the GPU");
    for (int step = 0; step < 600; ++step) {  // the busy experts keep moving
        const double error = run_batch(model, tiers, step % kLayers, 1 + step % 3, step / 30, 4, step % 5);
        check(error < 0.05, "a swap spoiled a result: error " + std::to_string(error));
    }
    check(take(tiers::kGpuSwaps) > 10, "experts should be swapped in");
    const uint64_t hits = take(tiers::kGpuRoutes);
    check(hits > 1200 && take(tiers::kDiskRoutes) > 0,
          "the cache should follow the busy experts: " + std::to_string(hits));
    check(run_batch(model, tiers, 0, 40, 0, kExperts, true) == 0, "a big batch stays on the CPU");
    check(tiers.gpu->error().empty(), "no error");
    shim_fails_streams = true;
    run_batch(model, tiers, 0, 8, 0, kExperts, true);
    shim_fails_streams = false;
    check(tiers.gpu->error().find("injected fault") != std::string::npos, "a GPU error is reported");
}

void check_refusal(const StoredModel& model, std::atomic<bool>* fault, const std::string& reason) {
    std::string given;
    if (fault) *fault = true;
    try {
        tiers::open_gpu_tier(model.catalog, model.gpu_settings(0.5, 1));
    } catch (const std::runtime_error& error) {
        given = error.what();
    }
    if (fault) *fault = false;
    check(given.find(reason) != std::string::npos, "expected a refusal with '" + reason + "', got '" + given + "'");
}

}  // namespace

void test_tiers() {
    for (const bool use_system_queue : {true, false}) {
        check_reading_ahead(use_system_queue);
        take(tiers::kDiskMisses);
        check_disk_tier(use_system_queue);
    }
    check_forecast_depth();
    check_warm_start();
    check_gpu_types();
    check_swaps_racing_compute();
    const StoredModel model(Type::Q8_0, Type::Q8_0);
    check_refusal(model, &shim_corrupts_copies, "differ from the CPU's");
    check_refusal(model, &shim_fails_allocations, "allocate");
    check_refusal(StoredModel(Type::Q8_0, Type::Q5_0), nullptr, "no kernel for q5_0");
}

}  // namespace strata::tests
