#include "tests/gpu/device.h"

#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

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

template <class Function>
void* entry(Function function) {
    return reinterpret_cast<void*>(+function);
}

Device* cpu() { return ggml::host().device_by_type(ggml::DeviceType::Cpu); }

// The GPU's memory, or pinned memory.
struct Pool {
    std::string name;
    BufferType type{};
};

struct Allocation {
    size_t size;
    Pool* pool;
};

Device gpu_device{};
Pool vram, pinned;
std::mutex allocating;
std::map<const uint8_t*, Allocation> allocations;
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
    auto* memory = static_cast<uint8_t*>(std::aligned_alloc(256, (size + 255) / 256 * 256));
    if (!memory) return nullptr;
    allocations[memory] = {size, &pool};
    Buffer* buffer = ggml::host().cpu_buffer_from_pointer(memory, size);
    buffer->buft = type;
    buffer->functions[kFreeEntry] = entry([](Buffer* self) {
        const std::lock_guard lock(allocating);
        allocations.erase(static_cast<uint8_t*>(api().base_of(self)));
        std::free(api().base_of(self));
    });
    return buffer;
}

// A graph as it was when it was launched. The caller may change its tensors as soon as the launch returns.
class Snapshot {
public:
    explicit Snapshot(const Graph& graph) : uid(graph.uid) {
        for (int index = 0; index < graph.n_nodes; ++index) {
            const Tensor* node = graph.nodes[index];
            if (ggml::is_view(node) || !(node->flags & ggml::kFlagCompute) || !api().bytes_of(node)) continue;
            Tensor* copy = nodes_.emplace_back(keep(node));
            for (Tensor*& source : copy->src) source = source ? keep(source) : nullptr;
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
            require(int(chosen.size()) == ids->ne[0], "a token's ids must differ");
            // ggml is not built with ThreadSanitizer, which would otherwise miss a swap into a slot that is being read.
            if (is_abandoned) continue;
            for (const int32_t id : chosen) {
                [[maybe_unused]] const volatile uint8_t byte = *ggml::rows_of<const uint8_t>(product->src[0], 2).at(id);
            }
        }
    }

    Tensor* keep(const Tensor* tensor) {
        const size_t bytes = api().bytes_of(tensor);
        if (bytes && (pool_at(tensor->data, bytes) != &vram || tensor->buffer->buft != &vram.type)) {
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
    std::map<const Tensor*, std::shared_ptr<Snapshot>> snapshots;  // by first node
    bool has_synchronized = false;
    Stream stream;
};

Context& context_of(Backend* backend) { return *static_cast<Context*>(backend->context); }
std::shared_future<void>& mark_of(Event* event) { return *static_cast<std::shared_future<void>*>(event->context); }

Status compute(Backend* backend, Graph* graph) {
    if (!graph->n_nodes) return Status::Success;
    Context& context = context_of(backend);
    std::shared_ptr<Snapshot>& snapshot = context.snapshots[graph->nodes[0]];
    if (!snapshot || !graph->uid || snapshot->uid != graph->uid) {
        snapshot = std::make_shared<Snapshot>(*graph);
    }
    context.stream.add([&context, snapshot = snapshot] { snapshot->run(context.processor.get()); });
    return Status::Success;
}

void upload(Backend* backend, Tensor* tensor, const void* from, size_t offset, size_t size) {
    uint8_t* to = static_cast<uint8_t*>(tensor->data) + offset;
    require(pool_at(to, size) == &vram, "an upload must go to the GPU's memory");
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
    backend->get_name = [](Backend*) { return vram.name.c_str(); };
    backend->free = [](Backend* self) { delete &context_of(self), delete self; };
    backend->graph_compute = compute;
    backend->transfers_and_plans[kUploadEntry] = entry(upload);
    backend->transfers_and_plans[kDownloadEntry] =
        entry([](Backend* self, const Tensor* tensor, void* to, size_t offset, size_t size) {
            const uint8_t* from = static_cast<uint8_t*>(tensor->data) + offset;
            context_of(self).stream.add([=] { std::memcpy(to, from, size); });
        });
    backend->transfers_and_plans[kSynchronizeEntry] = entry([](Backend* self) {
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

struct TestRecording final : Recording {
    std::vector<std::function<void()>> work;
};

void refuse_if_due() {
    if (launches_until_refusal > 0 && --launches_until_refusal == 0) throw std::runtime_error(kRefusal);
}

class TestDriver final : public Driver {
public:
    void launch(Backend* backend, const Kernel& kernel) override {
        require(context_of(backend).has_synchronized, "ggml makes a stream only at its first use");
        if (std::holds_alternative<Gather>(kernel) || std::holds_alternative<Pack>(kernel)) refuse_if_due();
        context_of(backend).stream.add([kernel] { std::visit([](const auto& work) { run(work); }, kernel); });
    }

    bool is_idle(Backend* backend) override { return context_of(backend).stream.is_idle(); }
    void sleep_until_idle(Backend* backend) override { context_of(backend).stream.wait(); }
    uint64_t patience() const override { return 60'000'000'000; }  // a busy machine must not fail a test
    bool can_record(Backend*, const Graph&) const override { return records_graphs; }

    std::unique_ptr<Recording> record(Backend* backend, const std::function<void()>& launches) override {
        auto recording = std::make_unique<TestRecording>();
        context_of(backend).stream.recording = &recording->work;
        launches();
        context_of(backend).stream.recording = nullptr;
        return recording;
    }

    void replay(Backend* backend, const Recording& recording) override {
        refuse_if_due();
        for (const auto& work : static_cast<const TestRecording&>(recording).work) context_of(backend).stream.add(work);
    }

    const uint8_t* pin(uint8_t* start, size_t bytes) override {
        const std::lock_guard lock(allocating);
        allocations[start] = {bytes, &pinned};
        return start;
    }

    void unpin(uint8_t* start) noexcept override {
        const std::lock_guard lock(allocating);
        allocations.erase(start);
    }

private:
    // Backwards, and with an odd number of threads, since nothing may depend on either.
    template <class Work>
    static void run(Work work) {
        constexpr int kThreads = 3;
        if constexpr (std::is_same_v<Work, Collect> || std::is_same_v<Work, Fetch>) {
            if (waits_until_impatient > 0 && --waits_until_impatient == 0) {
                work.exchange.patience = 0;
                work.exchange.number = UINT32_MAX;
            }
        }
        for (int block = work.blocks(); block--;) {
            const Copy task = work.enter(block);
            if (!task.bytes) continue;
            require((!task.from || pool_at(task.from, task.bytes)) && pool_at(task.to, task.bytes),
                    "a kernel can reach only pinned memory and the GPU's");
            for (int thread = kThreads; thread--;) work.work(task, block, {thread, kThreads});
            if constexpr (std::is_same_v<Work, Post>) work.leave();
        }
        if constexpr (std::is_same_v<Work, Fetch>) is_abandoned = work.exchange.routes->late;
        if constexpr (std::is_same_v<Work, Gather>) is_abandoned = false;
    }
};

void describe_memory(Pool& pool, const std::string& name) {
    pool.name = name;
    pool.type = *ggml::host().cpu_buffer_type();
    pool.type.get_name = [](BufferType* self) { return static_cast<Pool*>(self->context)->name.c_str(); };
    pool.type.alloc_buffer = allocate;
    pool.type.device = &gpu_device;
    pool.type.context = &pool;
}

void describe_device(Device& device, ggml::Registry* registry) {
    device.reg = registry;
    device.get_name = device.get_description = [](Device*) { return vram.name.c_str(); };
    device.get_type = [](Device*) { return ggml::DeviceType::Gpu; };
    device.init_backend = make_backend;
    device.get_buffer_type = [](Device*) { return &vram.type; };
    device.get_host_buffer_type = entry([](Device*) { return &pinned.type; });
    device.supports_op = [](Device*, const Tensor* node) { return cpu()->supports_op(cpu(), node); };
    device.supports_buft = [](Device*, BufferType* type) { return type == &vram.type; };
    device.events[kNewEventEntry] = entry([](Device* self) { return new Event{self, new std::shared_future<void>}; });
    device.events[kFreeEventEntry] = entry([](Device*, Event* event) { delete &mark_of(event), delete event; });
    device.events[kAwaitEntry] = entry([](Device*, Event* event) {
        if (mark_of(event).valid()) mark_of(event).wait();
    });
}

}  // namespace

Device* make_test_device() {
    static ggml::Registry registry{};
    registry.get_name = [](ggml::Registry*) { return "TestGPU"; };
    registry.get_proc_address = [](ggml::Registry*, const char* name) {
        const MakeDriver make = [](const void*) -> std::unique_ptr<Driver> { return std::make_unique<TestDriver>(); };
        return std::strcmp(name, kDriverExtension) == 0 ? entry(make) : nullptr;
    };
    describe_memory(vram, "TestGPU");
    describe_memory(pinned, "TestGPU_Host");
    vram.type.is_host = nullptr;
    describe_device(gpu_device, &registry);
    return &gpu_device;
}

}  // namespace strata::tests
