#include "tests/gpu/device.h"

#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <set>
#include <sstream>
#include <utility>
#include <vector>

#include "ggml/export.h"
#include "ggml/host.h"
#include "ggml/tensors.h"
#include "tests/gpu/entries.h"
#include "tests/gpu/stream.h"

namespace strata::tests {
namespace {

using namespace gpu;

void require(bool holds, const std::string& rule) {
    if (holds) return;
    std::fprintf(stderr, "TestGPU: %s\n", rule.c_str());
    std::abort();
}

std::string setting(const char* name, const char* otherwise) {
    return std::getenv(name) ? std::getenv(name) : otherwise;
}

template <class Function>
void* entry(Function function) {
    return reinterpret_cast<void*>(+function);
}

Device* cpu() { return ggml::host().device_by_type(ggml::DeviceType::Cpu); }

// A GPU's memory, or the pinned memory that all share.
struct Pool {
    std::string name;
    size_t limit = 0, used = 0, peak = 0;
    BufferType type{};
    Device device{};
};

struct Allocation {
    size_t size;
    Pool* pool;
};

std::deque<Pool> gpus;
Pool pinned;
std::mutex allocating;
std::map<const uint8_t*, Allocation> allocations;
std::atomic<uint64_t> synchronizations{0};
thread_local bool is_abandoned = false;  // a stream's step, after a timeout: its products then read any slots at all

Pool* pool_at(const void* place, size_t bytes = 1) {
    const std::lock_guard lock(allocating);
    auto found = allocations.upper_bound(static_cast<const uint8_t*>(place));
    if (found == allocations.begin()) return nullptr;
    --found;
    return static_cast<const uint8_t*>(place) + bytes <= found->first + found->second.size ? found->second.pool
                                                                                           : nullptr;
}

Buffer* allocate(BufferType* type, size_t size) {
    Pool& pool = *static_cast<Pool*>(type->context);
    const std::lock_guard lock(allocating);
    if (pool.used + size > pool.limit) {
        return &pool == &pinned ? api().allocate(ggml::host().cpu_buffer_type(), size) : nullptr;
    }
    auto* memory = static_cast<uint8_t*>(std::aligned_alloc(256, (size + 255) / 256 * 256));
    if (!memory) return nullptr;
    pool.peak = std::max(pool.peak, pool.used += size);
    allocations[memory] = {size, &pool};
    Buffer* buffer = ggml::host().cpu_buffer_from_pointer(memory, size);
    buffer->buft = type;
    buffer->functions[kFreeEntry] = entry([](Buffer* self) {
        const std::lock_guard lock(allocating);
        const auto freed = allocations.extract(static_cast<uint8_t*>(api().base_of(self)));
        freed.mapped().pool->used -= freed.mapped().size;
        std::free(api().base_of(self));
    });
    return buffer;
}

// A graph as it was when it was launched. The caller may change its tensors as soon as the launch returns.
class Recording {
public:
    Recording(const Graph& graph, const Pool& gpu) : uid(graph.uid) {
        for (int index = 0; index < graph.n_nodes; ++index) {
            const Tensor* node = graph.nodes[index];
            if (ggml::is_view(node) || !(node->flags & ggml::kFlagCompute) || !api().bytes_of(node)) continue;
            Tensor* copy = nodes_.emplace_back(keep(node, gpu));
            for (Tensor*& source : copy->src) source = source ? keep(source, gpu) : nullptr;
        }
    }

    void run(Backend* processor) {
        uint32_t no_use_counts = 0;
        Graph graph{};
        graph.visited_hash_set = {1, &no_use_counts, nullptr};
        for (Tensor **first = nodes_.data(), **end = first + nodes_.size(); first != end; first += graph.n_nodes) {
            if (is_routed(*first)) check_ids(*first);
            graph.nodes = first;
            graph.n_nodes = int(std::find_if(first + 1, end, is_routed) - first);
            require(processor->graph_compute(processor, &graph) == Status::Success, "ggml must run the graph");
        }
    }

    const uint64_t uid;

private:
    static bool is_routed(const Tensor* node) { return node->op == Op::MulMatId; }

    static void check_ids(const Tensor* product) {
        const Tensor* ids = product->src[2];
        for (int token = 0; token < ids->ne[1]; ++token) {
            const int32_t* first = ggml::rows_of<const int32_t>(ids).at(token);
            const std::set<int32_t> chosen(first, first + ids->ne[0]);
            require(*chosen.begin() >= 0 && *chosen.rbegin() < product->src[0]->ne[2], "an id must name a matrix");
            const bool is_exempt = std::strstr(product->src[0]->name, "chexps");  // GroveMoE's repeat by design
            require(int(chosen.size()) == ids->ne[0] || is_exempt, "a token's ids must differ");
            // ggml is not built with ThreadSanitizer, which would otherwise miss a swap into a slot that is being read.
            if (is_abandoned) continue;
            for (const int32_t id : chosen) {
                [[maybe_unused]] const volatile uint8_t byte = *ggml::rows_of<const uint8_t>(product->src[0], 2).at(id);
            }
        }
    }

    Tensor* keep(const Tensor* tensor, const Pool& gpu) {
        const size_t bytes = api().bytes_of(tensor);
        if (bytes && (pool_at(tensor->data, bytes) != &gpu || tensor->buffer->buft != &gpu.type)) {
            require(false, std::string(tensor->name) + " must be in the GPU's memory");
        }
        Tensor& copy = tensors_.emplace_back(*tensor);
        copy.buffer = nullptr;
        return &copy;
    }

    std::deque<Tensor> tensors_;
    std::vector<Tensor*> nodes_;
};

struct Context {
    std::unique_ptr<Backend, void (*)(Backend*)> processor{cpu()->init_backend(cpu(), nullptr),
                                                           [](Backend* self) { self->free(self); }};
    std::map<const Tensor*, std::shared_ptr<Recording>> recordings;  // by first node
    bool has_synchronized = false;
    Stream stream;
};

Context& context_of(Backend* backend) { return *static_cast<Context*>(backend->context); }
Pool& gpu_of(Device* device) { return *static_cast<Pool*>(device->context); }
std::shared_future<void>& mark_of(Event* event) { return *static_cast<std::shared_future<void>*>(event->context); }

Status compute(Backend* backend, Graph* graph) {
    if (!graph->n_nodes) return Status::Success;
    Context& context = context_of(backend);
    std::shared_ptr<Recording>& recording = context.recordings[graph->nodes[0]];
    if (!recording || !graph->uid || recording->uid != graph->uid) {
        recording = std::make_shared<Recording>(*graph, gpu_of(backend->device));
    }
    context.stream.add([&context, recording = recording] { recording->run(context.processor.get()); });
    return Status::Success;
}

void upload(Backend* backend, Tensor* tensor, const void* from, size_t offset, size_t size) {
    uint8_t* to = static_cast<uint8_t*>(tensor->data) + offset;
    require(pool_at(to, size) == &gpu_of(backend->device), "an upload must go to the GPU's memory");
    Stream& stream = context_of(backend).stream;
    stream.add([=] { std::memcpy(to, from, size); });
    if (pool_at(from, size) != &pinned) stream.wait();
}

Backend* make_backend(Device* device, const char*) {
    static constexpr uint8_t kGuid[16] = {'t', 'e', 's', 't', ' ', 'g', 'p', 'u'};
    auto* backend = new Backend{};
    backend->guid = &kGuid;
    backend->device = device;
    backend->context = new Context;
    ggml::host().cpu_set_threads(context_of(backend).processor.get(), 1);
    backend->get_name = [](Backend* self) { return gpu_of(self->device).name.c_str(); };
    backend->free = [](Backend* self) { delete &context_of(self), delete self; };
    backend->graph_compute = compute;
    backend->transfers_and_plans[kUploadEntry] = entry(upload);
    backend->transfers_and_plans[kDownloadEntry] =
        entry([](Backend* self, const Tensor* tensor, void* to, size_t offset, size_t size) {
            const uint8_t* from = static_cast<uint8_t*>(tensor->data) + offset;
            context_of(self).stream.add([=] { std::memcpy(to, from, size); });
        });
    backend->transfers_and_plans[kSynchronizeEntry] = entry([](Backend* self) {
        ++synchronizations;
        context_of(self).has_synchronized = true;
        context_of(self).stream.wait();
    });
    backend->events_and_optimizer[kRecordEntry] = entry([](Backend* self, Event* event) {
        const auto reached = std::make_shared<std::promise<void>>();
        mark_of(event) = reached->get_future();
        context_of(self).stream.add([reached] { reached->set_value(); });
    });
    backend->events_and_optimizer[kWaitEntry] = entry([](Backend* self, Event* event) {
        if (mark_of(event).valid()) context_of(self).stream.add([mark = mark_of(event)] { mark.wait(); });
    });
    return backend;
}

class TestDriver final : public Driver {
public:
    void launch(Backend* backend, const Kernel& kernel) override {
        require(context_of(backend).has_synchronized, "ggml makes a stream only at its first use");
        std::visit([&](const auto& work) { start(backend, work); }, kernel);
    }

    bool is_idle(Backend* backend) override { return context_of(backend).stream.is_idle(); }

    uint64_t patience() const override { return 60'000'000'000; }  // a busy machine must not fail a test

private:
    template <class Work>
    void start(Backend* backend, Work work) {
        constexpr bool kCollects = std::is_same_v<Work, Collect>;
        if constexpr (kCollects || std::is_same_v<Work, Fetch>) {
            if (waits_until_impatient > 0 && --waits_until_impatient == 0)
                work.exchange.patience = 0, ++work.exchange.number;
        }
        if constexpr (std::is_same_v<Work, Fetch>) {
            require(!work.most_fetches || pool_at(work.mover.from[0]) == &pinned,
                    "a kernel can read only pinned memory");
        }
        require(!kCollects || fault_ != "crash", "an illegal memory access was encountered");
        context_of(backend).stream.add([work, fault = kCollects ? fault_ : ""] {
            while (fault == "hang") std::this_thread::sleep_for(std::chrono::seconds(1));
            run(work, fault == "rows");
        });
    }

    // Backwards, and with an odd number of threads, since nothing may depend on either.
    template <class Work>
    static void run(const Work& work, bool only_waits) {
        constexpr int kThreads = 3;
        for (int block = work.blocks(); block--;) {
            const Move move = work.enter(block);
            if (move.to < 0 || only_waits) continue;
            for (int thread = kThreads; thread--;) work.work(move, block, {thread, kThreads});
            if constexpr (std::is_same_v<Work, Post>) work.leave();
        }
        if constexpr (std::is_same_v<Work, Fetch>) is_abandoned = work.exchange.routes->late;
        if constexpr (std::is_same_v<Work, Gather>) is_abandoned = false;
    }

    const std::string fault_ = setting("TEST_GPU_FAULT", "");
};

void describe_memory(Pool& pool, const std::string& name, size_t mebibytes, Device* device) {
    pool.name = name;
    pool.limit = mebibytes << 20;
    pool.type = *ggml::host().cpu_buffer_type();
    pool.type.get_name = [](BufferType* self) { return static_cast<Pool*>(self->context)->name.c_str(); };
    pool.type.alloc_buffer = allocate;
    pool.type.device = device;
    pool.type.context = &pool;
}

void describe_device(Pool& gpu, ggml::Registry* registry) {
    Device& device = gpu.device;
    gpu.type.is_host = nullptr;
    device.reg = registry;
    device.context = &gpu;
    device.get_name = [](Device* self) { return gpu_of(self).name.c_str(); };
    device.get_description = [](Device*) { return "Strata's test device"; };
    device.get_type = [](Device*) { return ggml::DeviceType::Gpu; };
    device.get_memory = [](Device* self, size_t* free, size_t* total) {
        *total = gpu_of(self).limit;
        *free = *total - gpu_of(self).used;
    };
    device.get_props = [](Device* self, ggml::DeviceProperties* properties) {
        *properties = {self->get_name(self), self->get_description(self), 0, 0, ggml::DeviceType::Gpu, nullptr, {}};
        properties->caps.async = properties->caps.host_buffer = properties->caps.events = true;
        properties->caps.mmap_support = true;
        self->get_memory(self, &properties->memory_free, &properties->memory_total);
    };
    device.init_backend = make_backend;
    device.get_buffer_type = [](Device* self) { return &gpu_of(self).type; };
    device.get_host_buffer_type = entry([](Device*) { return &pinned.type; });
    device.supports_op = [](Device*, const Tensor* node) { return cpu()->supports_op(cpu(), node); };
    device.supports_buft = [](Device* self, BufferType* type) { return type == &gpu_of(self).type; };
    device.offload_op = [](Device*, const Tensor* node) {
        return node->op == Op::MulMatId ? node->ne[2] >= 32 : node->op != Op::GetRows && node->ne[1] >= 32;
    };
    device.events[kNewEventEntry] = entry([](Device* self) { return new Event{self, new std::shared_future<void>}; });
    device.events[kFreeEventEntry] = entry([](Device*, Event* event) { delete &mark_of(event), delete event; });
    device.events[kAwaitEntry] = entry([](Device*, Event* event) {
        if (mark_of(event).valid()) mark_of(event).wait();
    });
}

ggml::Registry* make_registry() {
    static ggml::Registry registry{};
    registry.api_version = ggml::kBackendApiVersion;
    registry.get_name = [](ggml::Registry*) { return "TestGPU"; };
    registry.get_device_count = [](ggml::Registry*) { return gpus.size(); };
    registry.get_device = [](ggml::Registry*, size_t index) { return &gpus[index].device; };
    registry.get_proc_address = [](ggml::Registry*, const char* name) {
        const MakeDriver make = [](const void*) -> std::unique_ptr<Driver> { return std::make_unique<TestDriver>(); };
        return std::strcmp(name, kDriverExtension) == 0 ? entry(make) : nullptr;
    };
    std::istringstream sizes(setting("TEST_GPU_MIB", "4096"));
    for (std::string size; std::getline(sizes, size, ',');) {
        Pool& gpu = gpus.emplace_back();
        describe_memory(gpu, "TestGPU" + std::to_string(gpus.size() - 1), std::stoul(size), &gpu.device);
        describe_device(gpu, &registry);
    }
    describe_memory(pinned, "TestGPU_Host", std::stoul(setting("TEST_GPU_PINNABLE_MIB", "1000000")), &gpus[0].device);
    return &registry;
}

}  // namespace

ggml::Registry* gpu_registry() {
    static ggml::Registry* const made = make_registry();
    return made;
}

STRATA_EXPORT uint64_t test_gpu_synchronizations() { return synchronizations; }

// The most that has been allocated since the last call.
STRATA_EXPORT uint64_t test_gpu_take_peak(int index) { return std::exchange(gpus[index].peak, gpus[index].used); }

STRATA_EXPORT void test_gpu_lose_patience(int waits) { waits_until_impatient = waits; }

}  // namespace strata::tests
