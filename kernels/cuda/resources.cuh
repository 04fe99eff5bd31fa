// CUDA's memory and streams, freed when they go out of scope.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace strata::cuda {

inline void check(cudaError_t status, const char* action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or it would be reported again
    throw std::runtime_error(std::string("CUDA failed to ") + action + " (" + cudaGetErrorString(status) + ")");
}

using Memory = std::unique_ptr<uint8_t, void (*)(uint8_t*)>;

inline Memory device_memory(size_t size) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, size), "allocate VRAM");
    return {static_cast<uint8_t*>(memory), [](uint8_t* owned) { cudaFree(owned); }};
}

// The GPU can read and write it at the same address.
inline Memory pinned_memory(size_t size) {
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, size, cudaHostAllocMapped), "allocate pinned memory");
    return {static_cast<uint8_t*>(memory), [](uint8_t* owned) { cudaFreeHost(owned); }};
}

class Stream {
public:
    Stream() { check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "make a stream"); }
    Stream(const Stream&) = delete;
    ~Stream() { cudaStreamDestroy(handle_); }

    operator cudaStream_t() const { return handle_; }
    void upload(void* to, const void* from, size_t size) const {
        check(cudaMemcpyAsync(to, from, size, cudaMemcpyHostToDevice, handle_), "copy to the GPU");
    }
    void wait() const { check(cudaStreamSynchronize(handle_), "finish its work"); }

private:
    cudaStream_t handle_ = nullptr;
};

}  // namespace strata::cuda
