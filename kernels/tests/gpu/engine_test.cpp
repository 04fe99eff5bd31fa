// gpu_tests LIBGGML FOLDER: a seeded model test of the GPU engine, on the test device.
//
// Graphs of random batches and routes go through ggml's scheduler while the settings change, swaps race the products,
// long batches take slots, a disk tier lends its own, reads and launches fail, another thread runs graphs and the GPU
// loses patience. Each expert computes something different, so a route's result shows whose bytes it read. Every step
// must either report a failure, or agree with the CPU in every route.
#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <utility>

#include "ggml/state.h"
#include "gpu/device_hooks.h"
#include "tests/gpu/device.h"
#include "tests/support.h"

namespace strata::tests {
namespace {

using namespace gpu;

constexpr int kLayers = 5, kExperts = 16, kUsed = 3, kHidden = 64, kWidth = 32, kLongestBatch = 160;
constexpr size_t kMatrixBytes = kHidden * kWidth / 32 * 34, kStackBytes = kExperts * kMatrixBytes;
const char* const kRoles[] = {"gate", "up", "down"};

template <class Result = Tensor*, class... Arguments>
Result call(const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(ggml::find_symbol(name))(arguments...);
}

struct Arena {
    struct Parameters {
        size_t bytes;
        void* memory;
        bool no_alloc;
    };

    explicit Arena(void* memory = nullptr) : context(call<void*>("ggml_init", Parameters{kBytes, memory, true})) {}
    ~Arena() { call<void>("ggml_free", context); }

    Tensor* tensor(Type type, int64_t columns, int64_t rows, int64_t matrices = 1) const {
        return call("ggml_new_tensor_3d", context, type, columns, rows, matrices);
    }

    static constexpr size_t kBytes = 1 << 20;
    void* context;
};

int below(int limit) { return int(generator() % unsigned(limit)); }

void set(Tensor* tensor, const void* data) {
    call<void>("ggml_backend_tensor_set", tensor, data, size_t(0), api().bytes_of(tensor));
}

// Even layers are pinned, and the others are read from the file. Layer 1 has a bias, which stays on the GPU.
// With `tier_bytes`, none is pinned, and all go through a disk tier of that size.
class Weights {
public:
    Weights(Device* device, std::string path, size_t tier_bytes) : path_(std::move(path)) {
        DeviceHooks& hooks = DeviceHooks::of(device);
        tiers::Catalog catalog;
        for (int layer = 0; layer < kLayers; ++layer) {
            for (int role = 0; role < 3; ++role) {
                const int rows = role == 2 ? kHidden : kWidth, columns = kHidden * kWidth / rows;
                const RandomWeights drawn(Type::Q8_0, cpu::best_instructions(), rows, columns, kExperts);
                bytes_.insert(bytes_.end(), drawn.bytes.begin(), drawn.bytes.end());
                Tensor* stack = stacks[layer][role] = arena_.tensor(Type::Q8_0, columns, rows, kExperts);
                std::snprintf(stack->name, sizeof stack->name, "blk.%d.ffn_%s_exps.weight", layer, kRoles[role]);
                place(stack, hooks.expert_type(layer % 2 == 0 && !tier_bytes), drawn.bytes.data());
                catalog[layer].stacks[role] = {path_,
                                               (layer * 3 + role) * kStackBytes,
                                               kMatrixBytes,
                                               Type::Q8_0,
                                               rows,
                                               columns,
                                               kMatrixBytes / rows};
                catalog[layer].experts = kExperts;
            }
        }
        const std::vector<float> values = random_floats(kWidth * kExperts);
        place(gpu_bias = arena_.tensor(Type::F32, kWidth, kExperts), device->get_buffer_type(device), values.data());
        write();
        if (tier_bytes) ggml::state().tiers.disk = std::make_unique<tiers::DiskTier>(catalog, tier_bytes);
        for (int layer = 0; layer < kLayers; ++layer) {
            hooks.add_layer(layer, kUsed, std::vector<float>(kExperts));
            for (int role = 0; role < 3; ++role) {
                hooks.add_stack(stacks[layer][role]->name, path_, (layer * 3 + role) * kStackBytes, kMatrixBytes);
            }
        }
    }

    ~Weights() {
        ggml::state().tiers = {};
        for (Buffer* buffer : buffers_) api().free_buffer(buffer);
    }

    // In place, so that a swap that is reading the file finds either the right bytes or too few.
    void write() { std::ofstream(path_, std::ios::binary).write(bytes_.data(), std::streamsize(bytes_.size())); }
    void cut_short() { std::filesystem::resize_file(path_, below(int(bytes_.size()))); }

    Tensor *stacks[kLayers][3], *gpu_bias;

private:
    void place(Tensor* tensor, BufferType* type, const void* data) {
        Buffer* buffer = buffers_.emplace_back(api().allocate(type, api().bytes_of(tensor)));
        call<void>("ggml_backend_buffer_set_usage", buffer, Usage::Weights);
        call<Status>("ggml_backend_tensor_alloc", buffer, tensor, api().base_of(buffer));
        set(tensor, data);
    }

    Arena arena_;
    std::string path_;
    std::vector<char> bytes_;
    std::vector<Buffer*> buffers_;
};

struct Batch {
    // Some experts are busier than others, and `busiest` moves, so that there is always something to swap in.
    Batch(int tokens, int busiest) : inputs(random_floats(tokens * kHidden)) {
        for (int row = 0; row < kLayers * tokens; ++row) {
            std::vector<int32_t>& own = ids[row / tokens];
            for (int found = 0; found < kUsed;) {
                const int id = (busiest + below(1 + below(kExperts))) % kExperts;
                if (std::find(own.end() - found, own.end(), id) == own.end()) own.push_back(id), ++found;
            }
        }
    }

    std::vector<float> inputs;
    std::vector<int32_t> ids[kLayers];
};

// A scheduler that keeps its graph for as long as the batch's size stays the same, as llama.cpp's does.
class Runner {
public:
    Runner(const Weights& weights, Device* gpu) : weights_(weights) {
        Device* cpu = ggml::host().device_by_type(ggml::DeviceType::Cpu);
        if (gpu) backends_.push_back(gpu->init_backend(gpu, nullptr));
        backends_.push_back(cpu->init_backend(cpu, nullptr));
        ggml::host().cpu_set_threads(backends_.back(), 1);
        scheduler_ = call<void*>("ggml_backend_sched_new", backends_.data(), nullptr, int(backends_.size()),
                                 size_t(256), false, false);
        build(kLongestBatch);
        call<bool>("ggml_backend_sched_reserve", scheduler_, graph_);
        tokens_ = 0;
    }

    ~Runner() {
        call<void>("ggml_backend_sched_free", scheduler_);
        for (Backend* backend : backends_) backend->free(backend);
    }

    // Every route's result, layer by layer.
    std::vector<float> run(const Batch& batch) {
        if (const int tokens = int(batch.inputs.size() / kHidden); tokens != tokens_) {
            build(tokens);
            call<bool>("ggml_backend_sched_alloc_graph", scheduler_, graph_);
        }
        set(inputs_, batch.inputs.data());
        for (int layer = 0; layer < kLayers; ++layer) set(ids_[layer], batch.ids[layer].data());
        const Status status = call<Status>("ggml_backend_sched_graph_compute", scheduler_, graph_);
        check(status == Status::Success || DeviceHooks::report().failure, "a graph should run, or say why not");
        const size_t count = size_t(tokens_) * kUsed * kHidden;
        std::vector<float> results(kLayers * count);
        for (int layer = 0; layer < kLayers; ++layer) {
            api().download(results_[layer], &results[layer * count], 0, count * sizeof(float));
        }
        return results;
    }

private:
    void build(int tokens) {
        call<void>("ggml_backend_sched_reset", scheduler_);
        arena_.reset();
        arena_ = std::make_unique<Arena>(memory_.data());
        void* context = arena_->context;
        graph_ = call<Graph*>("ggml_new_graph_custom", context, size_t(256), false);
        call<void>("ggml_set_input", inputs_ = arena_->tensor(Type::F32, kHidden, 1, tokens_ = tokens));
        for (int layer = 0; layer < kLayers; ++layer) {
            Tensor *const *stacks = weights_.stacks[layer],
                          *ids = ids_[layer] = arena_->tensor(Type::I32, kUsed, tokens);
            call<void>("ggml_set_input", ids);
            Tensor* gate = call("ggml_mul_mat_id", context, stacks[0], inputs_, ids);
            Tensor* up = call("ggml_mul_mat_id", context, stacks[1], inputs_, ids);
            if (layer == 1) up = call("ggml_add_id", context, up, bias(), ids);
            Tensor* down =
                call("ggml_mul_mat_id", context, stacks[2], call("ggml_swiglu_split", context, gate, up), ids);
            call<void>("ggml_set_output", results_[layer] = call("ggml_scale", context, down, 2.0f));
            call<void>("ggml_build_forward_expand", graph_, results_[layer]);
        }
    }

    // The test device's memory is the host's, so the CPU's own graph can borrow it.
    Tensor* bias() {
        if (backends_.size() > 1) return weights_.gpu_bias;
        Tensor* copy = arena_->tensor(Type::F32, kWidth, kExperts);
        copy->buffer = weights_.stacks[1][0]->buffer;
        copy->data = weights_.gpu_bias->data;
        return copy;
    }

    const Weights& weights_;
    std::vector<Backend*> backends_;
    void* scheduler_;
    std::vector<uint64_t> memory_ = std::vector<uint64_t>(Arena::kBytes / 8);  // so that graphs reuse addresses
    std::unique_ptr<Arena> arena_;
    Graph* graph_;
    int tokens_;
    Tensor *inputs_, *ids_[kLayers], *results_[kLayers];
};

int wrong_routes(const std::vector<float>& results, const std::vector<float>& expected) {
    int wrong = 0;
    for (size_t start = 0; start < results.size(); start += kHidden) {
        const std::vector<float> row(&results[start], &results[start] + kHidden);
        wrong += !(relative_error(row, {&expected[start], &expected[start] + kHidden}) < 0.1);
    }
    return wrong;
}

// As a picture encoder does: graphs with no experts, on a backend and a thread of its own.
class Bystander {
public:
    explicit Bystander(Device* gpu) : backend_(gpu->init_backend(gpu, nullptr)), thread_([this] { run(); }) {}

    ~Bystander() {
        is_wanted_ = false;
        thread_.join();
        backend_->free(backend_);
    }

private:
    void run() {
        const auto optimize = reinterpret_cast<Optimize>(backend_->events_and_optimizer[kOptimizeEntry]);
        for (Graph graph{}; is_wanted_; ++graph.uid) {
            OptimizeParameters parameters{};
            optimize(backend_, &graph, &parameters);
            backend_->graph_compute(backend_, &graph);
            std::this_thread::sleep_for(std::chrono::microseconds(300));
        }
    }

    Backend* backend_;
    std::atomic<bool> is_wanted_{true};
    std::thread thread_;
};

Settings random_settings() {
    const double upload = below(4) * below(4), gpu_token = below(3) * below(3) * 2000;
    return {{upload, upload * 2, 1, below(2) / 4.0, gpu_token}, below(4), 1, !below(8), !below(8)};
}

struct Scene {
    Budget budget;
    size_t tier_bytes = 0;
    bool records = true;
};

void check_random_steps(Device* device, const std::string& path, Scene scene) {
    records_graphs = scene.records;
    // The CPU can take a short batch whole, and only a part of the longest.
    DeviceHooks::of(device).reserve(
        {kExperts, kUsed * kLongestBatch, 100, 2 * kHidden * sizeof(float), 16 * tiers::kPage});
    Weights weights(device, path, scene.tier_bytes);
    DeviceHooks::of(device).open(scene.budget);
    if (scene.tier_bytes) check(DeviceHooks::pin_tier(scene.tier_bytes / 2) == 0, "half of the tier should be pinned");
    {
        Runner engine(weights, device), plain(weights, nullptr);
        const Bystander bystander(device);
        for (int step = 0, tokens = 1; step < 300; ++step) {
            if (!below(4))
                tokens = below(2) ? 1 + below(3) : below(2) ? 1 + below(kLongestShortBatch) : 1 + below(kLongestBatch);
            DeviceHooks::settings() = random_settings();
            const bool cuts_file = !below(12), is_late = !below(25);
            if (cuts_file) weights.cut_short();
            waits_until_impatient = is_late ? 1 + below(2 * kLayers) : 0;
            const bool may_refuse = !cuts_file && !is_late && !below(8);
            launches_until_refusal = may_refuse ? 1 + below(kLayers) : 0;
            const Batch batch(tokens, step / 10);
            const int wrong = wrong_routes(engine.run(batch), plain.run(batch));
            std::string failure = std::exchange(DeviceHooks::report().failure, {}).reason;
            if (scene.tier_bytes) failure += ggml::state().tiers.disk->take_error();
            const std::string where = "step " + std::to_string(step) + " of " + std::to_string(tokens) + " tokens";
            check(!wrong || !failure.empty(),
                  where + " has " + std::to_string(wrong) + " wrong routes, and no failure");
            const std::string expected = may_refuse && launches_until_refusal == 0 ? kRefusal : "";
            check(failure == expected || cuts_file || is_late, where + " reports the wrong failure: " + failure);
            if (cuts_file) weights.write();
        }
    }
    DeviceHooks::close_all();
    DeviceHooks::release_all();
}

}  // namespace

void test_division();

}  // namespace strata::tests

// The last thread to hold a task's exception frees it. Its holders are counted in libstdc++, where the sanitizer is
// blind.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
    return "race:std::__future_base::_Result<void>::_M_destroy";
}

int main(int count, char** arguments) {
    using namespace strata;
    using namespace strata::tests;
    if (count != 3 || !dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL) || !ggml::host().problem.empty()) {
        std::printf("usage: gpu_tests LIBGGML FOLDER\n");
        return 2;
    }
    test_division();
    Device* device = make_test_device();
    constexpr size_t kLayer = 3 * kStackBytes, kTierLayer = kExperts * 3 * 2 * tiers::kPage;
    const Scene scenes[] = {
        {{0, 0}},                                    // the fewest slots
        {{kLayer * 7 / 4, 0}, 0, false},             // a graph that can't be recorded
        {{kLayer * 9 / 4, kLayer}},                  // slots in the compute buffer
        {{kLayer, 100 * kLayer}},                    // and so many that short batches grow into them
        {{6 * kLayer, 0}},                           // room for every expert
        {{kLayer * 7 / 4, 0}, kTierLayer},           // a tier that batches overflow
        {{kLayer * 9 / 4, kLayer}, 4 * kTierLayer},  // and one that holds most
    };
    for (const Scene& scene : scenes) check_random_steps(device, std::string(arguments[2]) + "/experts", scene);
    for (const Counter counter : {kHits, kFetches, kGuesses, kSwaps, kStagedBlocks, kRefills, kReplays, kHolds}) {
        check(DeviceHooks::report().counters[counter] > 20,
              "counter " + std::to_string(counter) + " should have risen");
    }
    std::printf("%d swaps, of which %d failed\n%d checks hold, %d do not\n",
                int(DeviceHooks::report().counters[kSwaps]), int(DeviceHooks::report().counters[kFailedSwaps]), passed,
                failed);
    return failed != 0;
}
