// A ggml device of GPU type that is small enough to build with sanitizers, which the stand-in for CUDA is not. It
// computes with ggml's CPU backend, but its work is asynchronous, and it refuses memory that a GPU couldn't reach.
#pragma once

#include <atomic>

#include "gpu/driver.h"

namespace strata::tests {

// Call it once.
ggml::Device* make_test_device();

// The kernel that counts this down to zero doesn't wait for the host.
inline std::atomic<int> waits_until_impatient{0};

// The replay, or the launch for a staged batch, that counts this down to zero throws `kRefusal`.
inline std::atomic<int> launches_until_refusal{0};
constexpr const char* kRefusal = "the driver refuses";

// Whether the driver says that graphs can be recorded.
inline bool records_graphs = true;

}  // namespace strata::tests
