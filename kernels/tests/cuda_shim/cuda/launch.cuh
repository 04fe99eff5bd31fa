// Stands in for CUDA in the tests. A stream is a thread with a queue, so copies really do race kernels. Blocks run
// one after another, and a block's threads in a loop.
#pragma once

#include <atomic>
#include <cmath>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "ggml/host.h"

#define __device__
#define __global__
#define STRATA_ANYWHERE inline
#define __forceinline__ inline
#define __shared__ static thread_local
#define __launch_bounds__(threads)

// Faults for a test to inject.
inline std::atomic<bool> shim_fails_allocations, shim_fails_streams, shim_corrupts_copies;

class ShimStream {
public:
    ~ShimStream() {
        add({});
        thread_.join();
    }

    void add(std::function<void()> work) {
        const std::lock_guard lock(mutex_);
        queue_.push_back(std::move(work));
        changed_.notify_all();
    }

    void drain() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return queue_.empty(); });
    }

private:
    void serve() {
        std::unique_lock lock(mutex_);
        while (changed_.wait(lock, [this] { return !queue_.empty(); }), queue_.front()) {
            const std::function<void()> work = queue_.front();
            lock.unlock();
            work();
            lock.lock();
            queue_.pop_front();
            changed_.notify_all();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::function<void()>> queue_;
    std::thread thread_{[this] { serve(); }};
};

using cudaStream_t = ShimStream*;
enum cudaError_t { cudaSuccess, cudaErrorUnknown };
enum { cudaMemcpyHostToDevice, cudaStreamNonBlocking, cudaHostAllocMapped };

inline const char* cudaGetErrorString(cudaError_t) { return "injected fault"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaMalloc(void** memory, size_t size) {
    *memory = shim_fails_allocations ? nullptr : std::malloc(size);
    return *memory ? cudaSuccess : cudaErrorUnknown;
}
inline cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) { return cudaMalloc(memory, size); }
inline cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
inline cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
    return *stream = new ShimStream, cudaSuccess;
}
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    stream->drain();
    return shim_fails_streams ? cudaErrorUnknown : cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, int, cudaStream_t stream) {
    stream->add([=] {
        std::memcpy(to, from, size);
        if (shim_corrupts_copies) std::memset(static_cast<char*>(to) + size / 2, 0, size / 4);
    });
    return cudaSuccess;
}

inline int atomicAdd(int* value, int amount) { return __atomic_fetch_add(value, amount, __ATOMIC_SEQ_CST); }
inline void __threadfence() {}
inline float __ldcg(const float* value) { return *value; }

namespace strata::cuda {

// Backwards, so that a phase which wrongly counts on a lower thread's work fails here too.
template <int Threads, class Work>
void each_thread(Work work) {
    for (int thread = Threads - 1; thread >= 0; --thread) work(thread);
}

template <int Threads, class Argument>
void launch(void (*kernel)(Argument), int blocks, cudaStream_t stream, Argument argument) {
    stream->add([=] {
        for (int block = 0; block < blocks; ++block) kernel(argument);
    });
}

inline uint32_t word_at(const uint8_t* bytes) {
    if (uintptr_t(bytes) % 2) std::abort();  // a GPU would fault
    return bytes[0] | bytes[1] << 8;
}

inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

inline float half_value(uint32_t bits) {
    const uint16_t half = uint16_t(bits);
    float value;
    ggml::host().type_traits(ggml::Type::F16)->to_float(&half, &value, 1);
    return value;
}

}  // namespace strata::cuda
