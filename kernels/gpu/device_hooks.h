// Puts the engine between ggml's scheduler and one of its GPUs, without a change to either.
//
// The experts are loaded into host memory under buffer types of the engine's own. While an engine is open, the GPU says
// that it supports those, so the scheduler gives it the whole graph and copies nothing. ggml's function tables are
// plain structs, and the entries that run, reorder and free are wrapped.
#pragma once

#include "gpu/engine.h"

namespace strata::gpu {

// Null if the engine can't run on this device.
MakeDriver driver_for(Device* device);

class DeviceHooks {
public:
    // Made at first use, and kept for good, as ggml's devices are.
    static DeviceHooks& of(Device* device);
    static void close_all();

    // After `close_all`: gives back what `reserve` took.
    static void release_all();

    // After `open`: pins up to so much of the disk tier's memory, until `close_all`. Returns how much was refused.
    static size_t pin_tier(size_t most_bytes);

    // Times some uploads on each open GPU, for the report's meter.
    static void time_uploads();

    static Settings& settings();
    static Report& report();

    // Pins the engine's own buffers. Call it before the experts are loaded, which may use up what the system will pin.
    void reserve(const PinnedBuffers::Sizes& sizes) { pinned_ = std::make_unique<PinnedBuffers>(device_, sizes); }

    // Pinned memory is copied from the file. The other kind is the file's mapping.
    BufferType* expert_type(bool pinned) { return pinned ? &pinned_type_ : &mapped_type_; }

    // Describes the layers, in the order in which they run, to the next `open`.
    void add_layer(int number, int used, const std::vector<float>& profile);
    void add_stack(const std::string& name, const std::string& path, uint64_t offset, size_t matrix_bytes);

    // Contexts that use the experts must be made after `open`, and freed before `close_all`.
    void open(Budget budget);

private:
    explicit DeviceHooks(Device* device);
    void make_buffer_types();
    Engine::Residence residence_in(const BufferType* type) const;
    void wrap(Backend& backend);

    Device* device_;
    Device stock_device_;
    Backend stock_backend_{};
    Device mapper_{};  // llama.cpp maps the file only for the default buffer type of a device that can wrap it
    BufferType pinned_type_{}, mapped_type_{};
    BufferType unpinned_type_{};  // what comes of the first where the system refuses to pin it
    std::string pinned_name_, mapped_name_, unpinned_name_;  // llama.cpp tells buffer types apart by name
    std::deque<Layer> layers_;
    std::map<std::pair<std::string, bool>, std::shared_ptr<tiers::File>> files_;  // by path, and whether it is cached
    std::unique_ptr<PinnedBuffers> pinned_;
    std::unique_ptr<Engine> engine_;
};

}  // namespace strata::gpu
