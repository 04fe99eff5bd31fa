// A ggml device of GPU type for tests. It computes with ggml's CPU backend, but otherwise acts as the CUDA one does:
// its work is asynchronous, a graph with a known uid is replayed as it was recorded, and it refuses host memory.
//
// TEST_GPU_MIB lists the devices' sizes. TEST_GPU_PINNABLE_MIB limits pinned memory. TEST_GPU_FAULT is `rows` (the
// CPU's rows never arrive), `crash` or `hang`.
#pragma once

#include <atomic>

#include "gpu/driver.h"

namespace strata::tests {

ggml::Registry* gpu_registry();

// The kernel that counts this down to zero doesn't wait for the host.
inline std::atomic<int> waits_until_impatient{0};

}  // namespace strata::tests
