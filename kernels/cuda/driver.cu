// Runs the kernels of gpu/kernels.h on the stream of one of ggml's CUDA backends. No other file calls CUDA.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "gpu/driver.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kVolta = 7, kAmpere = 8;  // major compute capabilities

template <class Work>
__global__ void __launch_bounds__(kThreads) run(const Work work) {
    __shared__ Copy task;
    if (threadIdx.x == 0) task = work.enter(blockIdx.x);
    __syncthreads();
    if (!task.bytes) return;
    work.work(task, blockIdx.x, {int(threadIdx.x), kThreads});
    if constexpr (std::is_same_v<Work, Post>) {
        __threadfence_system();
        __syncthreads();
        if (threadIdx.x == 0) work.leave();
    }
}

void check(cudaError_t status, const char* purpose) {
    if (status == cudaSuccess) return;
    cudaGetLastError();
    throw std::runtime_error(std::string("CUDA failed to ") + purpose + ": " + cudaGetErrorString(status));
}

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

struct CudaRecording final : Recording {
    ~CudaRecording() override {
        if (instance) cudaGraphExecDestroy(instance);
    }

    cudaGraphExec_t instance = nullptr;
};

class CudaDriver final : public Driver {
public:
    explicit CudaDriver(const void* device_memory) {
        // ggml's number for a device need not be CUDA's.
        cudaPointerAttributes attributes{};
        check(cudaPointerGetAttributes(&attributes, device_memory), "find the GPU");
        device_ = attributes.device;
        check(cudaSetDevice(device_), "select the GPU");
        if (!attribute(cudaDevAttrUnifiedAddressing)) throw std::runtime_error("the GPU can't address pinned memory");
        generation_ = attribute(cudaDevAttrComputeCapabilityMajor);
        has_virtual_memory_ = attribute(cudaDevAttrMemoryPoolsSupported);  // those pools are built on it
        load<Post>(), load<Fetch>(), load<Collect>(), load<Gather>(), load<Pack>();
        check(cudaEventCreateWithFlags(&idle_, cudaEventBlockingSync | cudaEventDisableTiming), "make an event");
    }

    ~CudaDriver() override { cudaEventDestroy(idle_); }

    void launch(Backend* backend, const Kernel& kernel) override {
        const cudaStream_t stream = stream_of(backend);
        std::visit([stream](const auto& work) { start(work, stream); }, kernel);
    }

    bool is_idle(Backend* backend) override {
        const cudaError_t status = cudaStreamQuery(stream_of(backend));
        if (status != cudaErrorNotReady) check(status, "run a step");
        return status == cudaSuccess;
    }

    void sleep_until_idle(Backend* backend) override {
        check(cudaEventRecord(idle_, stream_of(backend)), "mark a stream");
        check(cudaEventSynchronize(idle_), "copy experts");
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
        const cudaStream_t stream = stream_of(backend);
        auto recording = std::make_unique<CudaRecording>();
        cudaGraph_t graph = nullptr;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "start recording a step");
        try {
            launches();
        } catch (...) {
            if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
            cudaGetLastError();
            throw;
        }
        check(cudaStreamEndCapture(stream, &graph), "record a step");
        const cudaError_t status = cudaGraphInstantiateWithFlags(&recording->instance, graph, 0);
        cudaGraphDestroy(graph);
        if (status == cudaErrorMemoryAllocation) {
            cudaGetLastError();
            return nullptr;
        }
        check(status, "prepare a recorded step");
        return recording;
    }

    void replay(Backend* backend, const Recording& recording) override {
        check(cudaGraphLaunch(static_cast<const CudaRecording&>(recording).instance, stream_of(backend)),
              "replay a step");
    }

    // On Windows, kernels may see the memory at another address than the host does.
    const uint8_t* pin(uint8_t* start, size_t bytes) override {
        if (cudaHostRegister(start, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped) != cudaSuccess) {
            cudaGetLastError();
            return nullptr;
        }
        void* on_bus = nullptr;
        check(cudaHostGetDevicePointer(&on_bus, start, 0), "address pinned memory");
        return static_cast<const uint8_t*>(on_bus);
    }

    void unpin(uint8_t* start) noexcept override {
        if (cudaHostUnregister(start) != cudaSuccess) cudaGetLastError();
    }

private:
    int attribute(cudaDeviceAttr which) const {
        int value = 0;
        check(cudaDeviceGetAttribute(&value, which, device_), "describe the GPU");
        return value;
    }

    // Now, and not at its first launch, so that a build for another generation of GPU is refused at start.
    template <class Work>
    static void load() {
        cudaFuncAttributes attributes;
        check(cudaFuncGetAttributes(&attributes, run<Work>), "load Strata's kernels");
    }

    template <class Work>
    static void start(Work work, cudaStream_t stream) {
        void* arguments[] = {&work};
        check(cudaLaunchKernel(run<Work>, dim3(work.blocks()), dim3(kThreads), arguments, 0, stream),
              "launch a kernel");
    }

    cudaStream_t stream_of(Backend* backend) const {
        int current = -1;  // selecting is slow on Windows, even if nothing changes
        check(cudaGetDevice(&current), "select the GPU");
        if (current != device_) check(cudaSetDevice(device_), "select the GPU");
        const auto& context = *static_cast<const CudaContextStart*>(backend->context);
        void* stream = context.name == backend->get_name(backend) ? context.streams[context.device][0] : nullptr;
        if (!stream) throw std::runtime_error("can't find the stream of ggml's CUDA backend");
        return static_cast<cudaStream_t>(stream);
    }

    int device_, generation_;
    bool has_virtual_memory_;
    cudaEvent_t idle_;
};

}  // namespace

std::unique_ptr<Driver> make_cuda_driver(const void* device_memory) {
    return std::make_unique<CudaDriver>(device_memory);
}

}  // namespace strata::gpu
