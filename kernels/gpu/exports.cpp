// The GPU engine's C interface. A function that can fail returns a Code, and strata_last_reason then says why.
#include <utility>

#include "ggml/export.h"
#include "gpu/device_hooks.h"

namespace strata::gpu {

using ggml::attempt;

STRATA_EXPORT int strata_gpu_serves(Device* device) { return driver_for(device) != nullptr; }

// Before the experts are loaded. The arguments are PinnedBuffers::Sizes.
STRATA_EXPORT Code strata_gpu_reserve(Device* device, int experts, uint64_t batch_routes, uint64_t cpu_routes,
                                      uint64_t route_bytes, uint64_t bounce_bytes) {
    return attempt([=] {
        DeviceHooks::of(device).reserve(
            {experts, int(batch_routes), int(cpu_routes), size_t(route_bytes), size_t(bounce_bytes)});
        return Failure{};
    });
}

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

// `bytes` is the most to pin, and becomes how much of that the system refused.
STRATA_EXPORT Code strata_gpu_pin_tier(uint64_t* bytes) {
    return attempt([=] { return *bytes = DeviceHooks::pin_tier(size_t(*bytes)), Failure{}; });
}

// Between steps.
STRATA_EXPORT void strata_gpu_set(const Speeds* speeds, int swaps, int threads, int force_odd_to_cpu,
                                  int force_whole_layers) {
    DeviceHooks::settings() = {*speeds, swaps, threads, force_odd_to_cpu != 0, force_whole_layers != 0};
}

// From now on, the blocks of each step are timed.
STRATA_EXPORT void strata_gpu_start_timing() { DeviceHooks::report().meter.emplace(); }

STRATA_EXPORT void strata_gpu_stop_timing() { DeviceHooks::report().meter.reset(); }

// Before the timing stops. It times some uploads too.
STRATA_EXPORT Code strata_gpu_take_speeds(Speeds* speeds) {
    return attempt([=] {
        DeviceHooks::time_uploads();
        *speeds = DeviceHooks::report().meter->speeds();
        return std::exchange(DeviceHooks::report().failure, {});
    });
}

// The number of the self-check's next batch, or -1 after its last.
STRATA_EXPORT void strata_gpu_turn_route_log(int page) { DeviceHooks::report().routes.turn_to(page); }

// A ggml_backend_sched_eval_callback, for the self-check's plain path.
STRATA_EXPORT bool strata_gpu_follow_routes(Tensor* node, bool is_asking, void*) {
    const RouteLog& routes = DeviceHooks::report().routes;
    if (is_asking) return routes.has(node);
    routes.follow(node);
    return true;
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

STRATA_EXPORT void strata_gpu_release() { DeviceHooks::release_all(); }

}  // namespace strata::gpu
