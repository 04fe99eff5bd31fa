// The GPU engine's C interface. A function that can fail returns a Code, and strata_last_reason then says why.
#include <utility>

#include "ggml/export.h"
#include "gpu/device_hooks.h"

namespace strata::gpu {

using ggml::attempt;

STRATA_EXPORT int strata_gpu_serves(Device* device) { return driver_for(device) != nullptr; }

// The buffer type to load the experts of the device's layers into.
STRATA_EXPORT BufferType* strata_gpu_buffer_type(Device* device, int pinned) {
    return DeviceHooks::of(device).expert_type(pinned);
}

// `profile` has a count for each expert. Routes are counted under `number`, unless it is -1.
STRATA_EXPORT void strata_gpu_add_layer(Device* device, int number, int used, const float* profile, int experts) {
    DeviceHooks::of(device).add_layer(number, used, {profile, profile + experts});
}

// A tensor of the layer that was added last.
STRATA_EXPORT Code strata_gpu_add_stack(Device* device, const char* name, const char* path, uint64_t offset,
                                        uint64_t matrix_bytes) {
    return attempt(
        [=] { return DeviceHooks::of(device).add_stack(name, path, offset, size_t(matrix_bytes)), Failure{}; });
}

STRATA_EXPORT Code strata_gpu_open(Device* device, uint64_t own_bytes, uint64_t tail_bytes) {
    return attempt([=] { return DeviceHooks::of(device).open({size_t(own_bytes), size_t(tail_bytes)}), Failure{}; });
}

// Between steps.
STRATA_EXPORT void strata_gpu_set(float fetch_share, int swaps, int threads, int short_batch, int force_odd_to_cpu,
                                  int on_disk) {
    DeviceHooks::settings() = {fetch_share, swaps, threads, short_batch, force_odd_to_cpu != 0, on_disk != 0};
}

// Whether results since the last call are wrong. Later ones are not affected.
STRATA_EXPORT Code strata_gpu_take_failure() {
    return attempt([] { return std::exchange(DeviceHooks::report().failure, {}); });
}

// Fills `values` in the order of gpu::Counter.
STRATA_EXPORT void strata_gpu_counters(uint64_t* values) {
    for (const auto& counter : DeviceHooks::report().counters) *values++ = counter.load();
}

STRATA_EXPORT void strata_gpu_close() { DeviceHooks::close_all(); }

}  // namespace strata::gpu
