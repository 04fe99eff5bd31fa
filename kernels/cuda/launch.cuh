// How kernels are started, and how a block's threads take turns. The tests replace this one file, and so run all
// the rest of the CUDA source on the host.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define STRATA_ANYWHERE __host__ __device__ __forceinline__

namespace strata::cuda {

// One phase of a block: every thread runs `work`, and all have finished when it returns.
template <int Threads, class Work>
__device__ __forceinline__ void each_thread(Work work) {
    work(int(threadIdx.x));
    __syncthreads();
}

template <int Threads, class Argument>
void launch(void (*kernel)(Argument), int blocks, cudaStream_t stream, Argument argument) {
    kernel<<<blocks, Threads, 0, stream>>>(argument);
}

// Every block of ggml's starts on an even address.
STRATA_ANYWHERE uint32_t word_at(const uint8_t* bytes) { return *reinterpret_cast<const uint16_t*>(bytes); }

STRATA_ANYWHERE float half_value(uint32_t bits) {
    __half_raw raw;
    raw.x = uint16_t(bits);
    return __half2float(__half(raw));
}

STRATA_ANYWHERE int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __popc(bits);
#else
    int count = 0;
    for (; bits; bits &= bits - 1) ++count;
    return count;
#endif
}

}  // namespace strata::cuda
