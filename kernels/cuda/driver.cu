// Runs the kernels of gpu/kernels.h on the stream of one of ggml's CUDA backends. No other file calls CUDA.
#include <cuda_runtime.h>

#include <stdexcept>
#include <type_traits>

#include "gpu/driver.h"

namespace strata::gpu {
namespace {

constexpr int kThreads = 512;

template <class Work>
__global__ void __launch_bounds__(kThreads) run(const Work work) {
    __shared__ Move move;
    if (threadIdx.x == 0) move = work.enter(blockIdx.x);
    __syncthreads();
    if (move.to < 0) return;
    work.work(move, blockIdx.x, {int(threadIdx.x), kThreads});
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

class CudaDriver final : public Driver {
public:
    explicit CudaDriver(const void* device_memory) {
        // ggml's number for a device need not be CUDA's.
        cudaPointerAttributes attributes{};
        check(cudaPointerGetAttributes(&attributes, device_memory), "find the GPU");
        device_ = attributes.device;
        check(cudaSetDevice(device_), "select the GPU");
        int unified = 0;
        check(cudaDeviceGetAttribute(&unified, cudaDevAttrUnifiedAddressing, device_), "describe the GPU");
        if (!unified) throw std::runtime_error("the GPU can't address pinned memory");
        load<Post>(), load<Fetch>(), load<Collect>(), load<Gather>();
    }

    void launch(Backend* backend, const Kernel& kernel) override {
        const cudaStream_t stream = stream_of(backend);
        std::visit([stream](const auto& work) { start(work, stream); }, kernel);
    }

    bool is_idle(Backend* backend) override {
        const cudaError_t status = cudaStreamQuery(stream_of(backend));
        if (status != cudaErrorNotReady) check(status, "run a step");
        return status == cudaSuccess;
    }

    uint64_t patience() const override { return 1'500'000'000; }  // Windows resets a GPU after two seconds

private:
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

    int device_;
};

}  // namespace

std::unique_ptr<Driver> make_cuda_driver(const void* device_memory) {
    return std::make_unique<CudaDriver>(device_memory);
}

}  // namespace strata::gpu
