// All that the engine needs of a GPU beyond ggml's interface for backends.
#pragma once

#include <memory>

#include "gpu/abi.h"
#include "gpu/kernels.h"

namespace strata::gpu {

// Its methods throw std::runtime_error.
class Driver {
public:
    virtual ~Driver() = default;

    // Puts a kernel on a backend's own stream, in order with its graphs. The backend has been synchronized before.
    virtual void launch(Backend* backend, const Kernel& kernel) = 0;

    // Whether the stream has run dry. It never blocks, and it sends off any launches that the system is holding back.
    virtual bool is_idle(Backend* backend) = 0;

    // The longest that a kernel may wait for the host, in nanoseconds.
    virtual uint64_t patience() const = 0;
};

// Is given an address in the memory of the GPU that the driver is for.
using MakeDriver = std::unique_ptr<Driver> (*)(const void* device_memory);

// The name under which a ggml backend may offer a MakeDriver of its own.
constexpr const char* kDriverExtension = "strata_make_driver";

// Defined only in a build with CUDA.
std::unique_ptr<Driver> make_cuda_driver(const void* device_memory);

}  // namespace strata::gpu
