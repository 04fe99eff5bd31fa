// All that the engine needs of a GPU beyond ggml's interface for backends.
#pragma once

#include <functional>
#include <memory>
#include <variant>

#include "gpu/abi.h"
#include "gpu/kernels.h"

namespace strata::gpu {

using Kernel = std::variant<Post, Fetch, Collect, Gather, Pack>;

// Launches that were recorded together, with their arguments as they then were. It must not outlive its driver.
class Recording {
public:
    virtual ~Recording() = default;
};

// Its methods throw std::runtime_error.
class Driver {
public:
    virtual ~Driver() = default;

    // Puts a kernel on a backend's own stream, in order with its graphs. The backend has been synchronized before.
    virtual void launch(Backend* backend, const Kernel& kernel) = 0;

    // Whether the stream has run dry. It never blocks, and it sends off any launches that the system is holding back.
    virtual bool is_idle(Backend* backend) = 0;

    // Waits for the stream without spinning. For one thread at a time.
    virtual void sleep_until_idle(Backend* backend) = 0;

    // The longest that a kernel may wait for the host, in nanoseconds.
    virtual uint64_t patience() const = 0;

    // Whether ggml would launch the graph without waiting for the GPU, and with scratch memory that never moves.
    virtual bool can_record(Backend* backend, const Graph& graph) const = 0;

    // Keeps what `launches` puts on the stream, and runs none of it. Null if the GPU has no room for that.
    virtual std::unique_ptr<Recording> record(Backend* backend, const std::function<void()>& launches) = 0;
    virtual void replay(Backend* backend, const Recording& recording) = 0;

    // Pins whole pages of the caller's memory. Returns the address that kernels read them at, or null if refused.
    virtual const uint8_t* pin(uint8_t* start, size_t bytes) = 0;
    virtual void unpin(uint8_t* start) noexcept = 0;
};

// Is given an address in the memory of the GPU that the driver is for.
using MakeDriver = std::unique_ptr<Driver> (*)(const void* device_memory);

// The name under which a ggml backend may offer a MakeDriver of its own.
constexpr const char* kDriverExtension = "strata_make_driver";

// Defined only in a build with CUDA.
std::unique_ptr<Driver> make_cuda_driver(const void* device_memory);

}  // namespace strata::gpu
