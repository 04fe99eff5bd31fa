// The GPU's entries to gpu/kernels.h. NVRTC must be able to compile them, so they include nothing else.
#include "gpu/kernels.h"

using namespace strata::gpu;

// False, in all of a block's threads, if it had nothing to do.
template <class Work>
__device__ bool run(const Work& work) {
    __shared__ Copy task;
    if (threadIdx.x == 0) task = work.enter(blockIdx.x);
    __syncthreads();
    if (!task.bytes) return false;
    work.work(task, blockIdx.x, {int(threadIdx.x), kThreadsPerBlock});
    return true;
}

#define KERNEL extern "C" __global__ void __launch_bounds__(kThreadsPerBlock)

KERNEL strata_post(const Post post) {
    if (!run(post)) return;
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) post.leave();
}

KERNEL strata_fetch(const Fetch fetch) { run(fetch); }
KERNEL strata_collect(const Collect collect) { run(collect); }
KERNEL strata_gather(const Gather gather) { run(gather); }
KERNEL strata_pack(const Pack pack) { run(pack); }
