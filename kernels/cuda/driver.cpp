// Runs the kernels of gpu/kernels.h on the stream of one of ggml's CUDA backends. No other file calls CUDA.
//
// ggml uses CUDA's runtime, and this the driver beneath it. The two share streams, memory and captures, because the
// runtime works in each GPU's primary context, and so does this.
#include "gpu/driver.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "cuda/api.h"
#include "cuda/ggml_stream.h"
#include "cuda/images.h"

namespace strata::gpu {
namespace {

using cuda::check;

constexpr int kVolta = 7, kAmpere = 8;  // major compute capabilities

// In the order of Kernel's alternatives.
constexpr const char* kKernelNames[] = {"strata_post", "strata_fetch", "strata_collect", "strata_gather",
                                        "strata_pack"};
static_assert(std::size(kKernelNames) == std::variant_size_v<Kernel>);

bool is_built_with(Backend* backend, const char* wanted) {
    ggml::Registry* registry = backend->device->reg;
    const auto list = reinterpret_cast<ListFeatures>(registry->get_proc_address(registry, "ggml_backend_get_features"));
    for (const Feature* feature = list(registry); feature->name; ++feature) {
        if (std::strcmp(feature->name, wanted) == 0) return true;
    }
    return false;
}

// For some types, ggml's routed product reads its ids back and so waits for the stream, which a capture forbids.
// This names only the cases that ggml_cuda_mul_mat_id_needs_sync is sure to clear, from Volta on.
bool never_waits(const Tensor* product, int generation) {
    using Type = ggml::Type;
    constexpr Type kBatched[] = {Type::Q1_0,   Type::Q2_0,    Type::Q4_0,   Type::Q4_1,  Type::Q5_0,    Type::Q5_1,
                                 Type::Q8_0,   Type::Q2_K,    Type::Q3_K,   Type::Q4_K,  Type::Q5_K,    Type::Q6_K,
                                 Type::IQ1_S,  Type::IQ2_XXS, Type::IQ2_XS, Type::IQ2_S, Type::IQ3_XXS, Type::IQ3_S,
                                 Type::IQ4_XS, Type::IQ4_NL,  Type::MXFP4,  Type::NVFP4};
    const Tensor* weights = product->src[0];
    const int64_t tokens = product->ne[2];
    if (product->type != Type::F32 || product->src[1]->type != Type::F32) return false;
    if (std::count(std::begin(kBatched), std::end(kBatched), weights->type)) return true;
    if (weights->type == Type::IQ1_M) return tokens == 1;
    const bool needs_ampere = weights->type == Type::F32 || weights->type == Type::BF16;
    const bool has_tensor_cores = weights->type == Type::F16 || (needs_ampere && generation >= kAmpere);
    return has_tensor_cores && weights->ne[0] % 64 == 0 && weights->ne[1] % 32 == 0 && tokens <= 128;
}

// A hold on the primary context of the GPU that has some memory. ggml's number for that GPU need not be CUDA's.
class Context {
public:
    explicit Context(const void* device_memory) {
        int ordinal = 0;
        check(api_.cuPointerGetAttribute(&ordinal, cuda::kDeviceOrdinal, cuda::Address(device_memory)), "find the GPU");
        check(api_.cuDeviceGet(&device_, ordinal), "find the GPU");
        check(api_.cuDevicePrimaryCtxRetain(&handle_, device_), "open the GPU");
    }
    Context(const Context&) = delete;
    ~Context() { api_.cuDevicePrimaryCtxRelease_v2(device_); }

    // Unlike the runtime, the driver gives a new thread no context. And ggml may have left another GPU's.
    cuda::Result select() const noexcept {
        cuda::Context current = nullptr;  // selecting is slow on Windows, even if nothing changes
        api_.cuCtxGetCurrent(&current);
        return current == handle_ ? cuda::kSuccess : api_.cuCtxSetCurrent(handle_);
    }

    int attribute(int which) const {
        int value = 0;
        check(api_.cuDeviceGetAttribute(&value, which, device_), "describe the GPU");
        return value;
    }

private:
    const cuda::Api& api_ = cuda::api();
    cuda::Device device_ = 0;
    cuda::Context handle_ = nullptr;
};

// Frees one of CUDA's objects, in its context.
template <class Object>
struct Free {
    const Context* context;
    cuda::Result (*free)(Object*);

    void operator()(Object* object) const { context->select(), free(object); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Free<std::remove_pointer_t<Handle>>>;

struct CudaRecording final : Recording {
    explicit CudaRecording(Owned<cuda::GraphInstance> made) : instance(std::move(made)) {}

    Owned<cuda::GraphInstance> instance;
};

class CudaDriver final : public Driver {
public:
    explicit CudaDriver(const void* device_memory)
        : context_(device_memory),
          generation_(context_.attribute(cuda::kMajorCapability)),
          has_virtual_memory_(context_.attribute(cuda::kHasMemoryPools)),  // those pools are built on it
          module_(load_module()),
          idle_(make_event()) {
        if (!context_.attribute(cuda::kHasUnifiedAddressing)) {
            throw std::runtime_error("the GPU can't address pinned memory");
        }
        // This loads each kernel now. Loading one at its first launch could wait for a kernel that waits for the host.
        for (size_t index = 0; index < std::size(kKernelNames); ++index) {
            check(api_.cuModuleGetFunction(&functions_[index], module_.get(), kKernelNames[index]),
                  "load Strata's kernels");
        }
    }

    void launch(Backend* backend, const Kernel& kernel) override {
        const cuda::Stream stream = stream_of(backend);
        const auto start = [&](auto work) {
            void* arguments[] = {&work};
            return api_.cuLaunchKernel(functions_[kernel.index()], work.blocks(), 1, 1, kThreadsPerBlock, 1, 1, 0,
                                       stream, arguments, nullptr);
        };
        check(std::visit(start, kernel), "launch a kernel");
    }

    bool is_idle(Backend* backend) override {
        const cuda::Result status = api_.cuStreamQuery(stream_of(backend));
        if (status != cuda::kNotReady) check(status, "run a step");
        return status == cuda::kSuccess;
    }

    void sleep_until_idle(Backend* backend) override {
        check(api_.cuEventRecord(idle_.get(), stream_of(backend)), "mark a stream");
        check(api_.cuEventSynchronize(idle_.get()), "copy experts");
    }

    uint64_t patience() const override { return 1'500'000'000; }  // Windows resets a GPU after two seconds

    bool can_record(Backend* backend, const Graph& graph) const override {
        // Without virtual memory, ggml may free scratch memory that a recording still points to.
        if (!has_virtual_memory_ || is_built_with(backend, "NO_VMM")) return false;
        // `never_waits` holds for neither of these, and ggml aborts if it waits during a capture.
        if (generation_ < kVolta || is_built_with(backend, "FORCE_CUBLAS")) return false;
        return std::all_of(graph.nodes, graph.nodes + graph.n_nodes, [this](const Tensor* node) {
            return node->op != Op::MulMatId || never_waits(node, generation_);
        });
    }

    // Always a new instance: on Hopper, an updated one keeps cuBLAS's old cluster sizes.
    std::unique_ptr<Recording> record(Backend* backend, const std::function<void()>& launches) override {
        const cuda::Stream stream = stream_of(backend);
        cuda::Graph graph = nullptr;
        check(api_.cuStreamBeginCapture_v2(stream, cuda::kRelaxedCapture), "start recording a step");
        try {
            launches();
        } catch (...) {
            if (api_.cuStreamEndCapture(stream, &graph) == cuda::kSuccess) api_.cuGraphDestroy(graph);
            throw;
        }
        check(api_.cuStreamEndCapture(stream, &graph), "record a step");
        cuda::GraphInstance instance = nullptr;
        const cuda::Result status = api_.cuGraphInstantiateWithFlags(&instance, graph, 0);
        api_.cuGraphDestroy(graph);
        if (status == cuda::kOutOfMemory) return nullptr;
        check(status, "prepare a recorded step");
        return std::make_unique<CudaRecording>(own(instance, api_.cuGraphExecDestroy));
    }

    void replay(Backend* backend, const Recording& recording) override {
        const cuda::GraphInstance instance = static_cast<const CudaRecording&>(recording).instance.get();
        check(api_.cuGraphLaunch(instance, stream_of(backend)), "replay a step");
    }

    // On Windows, kernels may see the memory at another address than the host does.
    const uint8_t* pin(uint8_t* start, size_t bytes) override {
        select();
        if (api_.cuMemHostRegister_v2(start, bytes, cuda::kPortable | cuda::kMapped) != cuda::kSuccess) return nullptr;
        cuda::Address on_bus = 0;
        check(api_.cuMemHostGetDevicePointer_v2(&on_bus, start, 0), "address pinned memory");
        return reinterpret_cast<const uint8_t*>(on_bus);
    }

    void unpin(uint8_t* start) noexcept override {
        context_.select();
        api_.cuMemHostUnregister(start);
    }

private:
    void select() const { check(context_.select(), "select the GPU"); }

    template <class Object>
    Owned<Object*> own(Object* object, cuda::Result (*free)(Object*)) const {
        return {object, {&context_, free}};
    }

    // Machine code for the GPU's generation, or else PTX, which the driver compiles.
    Owned<cuda::Module> load_module() const {
        select();
        cuda::Module loaded = nullptr;
        const void* code = cuda::machine_code(generation_);
        if (!code || api_.cuModuleLoadData(&loaded, code) != cuda::kSuccess) {
            check(api_.cuModuleLoadData(&loaded, cuda::ptx()), "load Strata's kernels");
        }
        return own(loaded, api_.cuModuleUnload);
    }

    Owned<cuda::Event> make_event() const {
        cuda::Event event = nullptr;
        check(api_.cuEventCreate(&event, cuda::kBlockingEvent | cuda::kUntimedEvent), "make an event");
        return own(event, api_.cuEventDestroy_v2);
    }

    cuda::Stream stream_of(Backend* backend) const {
        select();
        return static_cast<cuda::Stream>(cuda::ggml_stream(backend->context, backend->get_name(backend)));
    }

    const cuda::Api& api_ = cuda::api();
    Context context_;
    int generation_;
    bool has_virtual_memory_;
    Owned<cuda::Module> module_;
    Owned<cuda::Event> idle_;
    cuda::Function functions_[std::size(kKernelNames)] = {};
};

}  // namespace

std::unique_ptr<Driver> make_cuda_driver(const void* device_memory) {
    return std::make_unique<CudaDriver>(device_memory);
}

}  // namespace strata::gpu
