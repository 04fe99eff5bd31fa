#include "gpu/device_hooks.h"

#include <utility>

#include "ggml/host.h"

namespace strata::gpu {
namespace {

// ggml's callbacks carry no user data. Never destroyed, since threads may outlive the exit handlers.
struct AllHooks {
    std::map<Device*, DeviceHooks*> by_device;
    HostExperts experts;
    Settings settings;
    Report report;
};

AllHooks& all_hooks() {
    static AllHooks* const made = new AllHooks;
    return *made;
}

template <class Handle>
DeviceHooks& hooks_in(Handle* handle) {
    return *static_cast<DeviceHooks*>(handle->context);
}

Buffer* retyped(Buffer* buffer, BufferType* type) {
    if (buffer) buffer->buft = type;
    return buffer;
}

// An exception can't be thrown through ggml.
template <class Action>
Status logging_failure(Action action) {
    try {
        return action();
    } catch (const std::exception& error) {
        api().log(kErrorLevel, "Strata's GPU engine failed: %s\n", error.what());
        all_hooks().report.fail(ggml::current_failure());
        return kFailed;
    }
}

}  // namespace

MakeDriver driver_for(Device* device) {
    ggml::Registry* registry = device->reg;
    if (device->get_type(device) != ggml::DeviceType::Gpu) return nullptr;
#ifdef STRATA_CUDA
    if (std::strcmp(registry->get_name(registry), "CUDA") == 0) return make_cuda_driver;
#endif
    if (!registry->get_proc_address) return nullptr;
    return reinterpret_cast<MakeDriver>(registry->get_proc_address(registry, kDriverExtension));
}

DeviceHooks& DeviceHooks::of(Device* device) {
    DeviceHooks*& hooks = all_hooks().by_device[device];
    return hooks ? *hooks : *(hooks = new DeviceHooks(device));
}

Settings& DeviceHooks::settings() { return all_hooks().settings; }

Report& DeviceHooks::report() { return all_hooks().report; }

void DeviceHooks::close_all() {
    for (const auto& [device, hooks] : all_hooks().by_device) {
        if (hooks->engine_) hooks->engine_->cache().swapper().drain();
    }
    all_hooks().experts.unpin_tier();
    for (const auto& [device, hooks] : all_hooks().by_device) {
        hooks->engine_.reset();
        hooks->layers_.clear();
        hooks->files_.clear();
    }
    report().failure = {};
}

void DeviceHooks::release_all() {
    for (const auto& [device, hooks] : all_hooks().by_device) hooks->pinned_.reset();
}

// What one GPU's driver pins, all can read.
size_t DeviceHooks::pin_tier(size_t most_bytes) {
    for (const auto& [device, hooks] : all_hooks().by_device) {
        if (hooks->engine_) return all_hooks().experts.pin_tier(hooks->engine_->cache().driver(), most_bytes);
    }
    return 0;
}

void DeviceHooks::time_uploads() {
    for (const auto& [device, hooks] : all_hooks().by_device) {
        if (hooks->engine_) hooks->engine_->cache().time_uploads(report().meter.value());
    }
}

Engine::Residence DeviceHooks::residence_in(const BufferType* type) const {
    if (type == &pinned_type_) return Engine::Residence::Pinned;
    if (type == &unpinned_type_) return Engine::Residence::Unpinned;
    return type == &mapped_type_ ? Engine::Residence::Mapped : Engine::Residence::Elsewhere;
}

DeviceHooks::DeviceHooks(Device* device) : device_(device), stock_device_(*device) {
    make_buffer_types();
    device->supports_buft = [](Device* self, BufferType* type) {
        DeviceHooks& hooks = of(self);
        if (hooks.residence_in(type) != Engine::Residence::Elsewhere) return bool(hooks.engine_);
        return hooks.stock_device_.supports_buft(self, type);
    };
    device->init_backend = [](Device* self, const char* parameters) {
        DeviceHooks& hooks = of(self);
        Backend* backend = hooks.stock_device_.init_backend(self, parameters);
        if (backend && hooks.engine_) hooks.wrap(*backend);
        return backend;
    };
}

void DeviceHooks::make_buffer_types() {
    pinned_name_ = device_->get_name(device_) + std::string("_Pinned");
    mapped_name_ = device_->get_name(device_) + std::string("_Mapped");
    unpinned_name_ = device_->get_name(device_) + std::string("_Unpinned");
    mapper_ = *ggml::host().device_by_type(ggml::DeviceType::Cpu);
    mapper_.context = this;
    mapper_.get_name = mapper_.get_description = [](Device*) { return "StrataExperts"; };
    mapper_.get_props = [](Device* self, ggml::DeviceProperties* properties) {
        *properties = {};
        properties->name = properties->description = self->get_name(self);
        properties->caps.buffer_from_host_ptr = properties->caps.mmap_support = true;
    };
    mapper_.get_buffer_type = [](Device* self) { return &hooks_in(self).mapped_type_; };
    mapper_.buffer_from_host_ptr = [](Device* self, void* data, size_t size, size_t) {
        return retyped(ggml::host().cpu_buffer_from_pointer(data, size), &hooks_in(self).mapped_type_);
    };

    mapped_type_ = *ggml::host().cpu_buffer_type();
    mapped_type_.device = &mapper_;
    mapped_type_.context = this;
    mapped_type_.get_name = [](BufferType* self) { return hooks_in(self).mapped_name_.c_str(); };
    mapped_type_.alloc_buffer = [](BufferType* self, size_t size) {
        return retyped(api().allocate(ggml::host().cpu_buffer_type(), size), self);
    };

    unpinned_type_ = mapped_type_;
    unpinned_type_.get_name = [](BufferType* self) { return hooks_in(self).unpinned_name_.c_str(); };

    // Pinned in parts of up to 2 GiB. A part that the system won't pin comes back as ordinary memory, and still works.
    pinned_type_ = mapped_type_;
    size_t (*const largest_part)(BufferType*) = [](BufferType*) { return size_t(2) << 30; };
    pinned_type_.sizing[kMaxSizeEntry] = reinterpret_cast<void*>(largest_part);
    pinned_type_.get_name = [](BufferType* self) { return hooks_in(self).pinned_name_.c_str(); };
    pinned_type_.alloc_buffer = [](BufferType* self, size_t size) {
        DeviceHooks& hooks = hooks_in(self);
        BufferType* host = api().host_buffer_type(hooks.device_);
        Buffer* buffer = api().allocate(host ? host : ggml::host().cpu_buffer_type(), size);
        const bool is_pinned = buffer && buffer->buft == host;
        if (!is_pinned) report().count(kUnpinnedBytes, size);
        return retyped(buffer, is_pinned ? self : &hooks.unpinned_type_);
    };
}

void DeviceHooks::wrap(Backend& backend) {
    stock_backend_ = backend;
    backend.graph_compute = [](Backend* self, Graph* graph) {
        DeviceHooks& hooks = of(self->device);
        if (!hooks.engine_) return hooks.stock_backend_.graph_compute(self, graph);
        return logging_failure([&] { return hooks.engine_->compute(self, *graph); });
    };
    backend.free = [](Backend* self) {
        DeviceHooks& hooks = of(self->device);
        if (hooks.engine_) hooks.engine_->forget(self);
        hooks.stock_backend_.free(self);
    };
    const Optimize optimize = [](Backend* self, Graph* graph, OptimizeParameters* parameters) {
        DeviceHooks& hooks = of(self->device);
        if (hooks.engine_) {
            logging_failure([&] { return hooks.engine_->optimize(self, *graph, *parameters), Status::Success; });
        }
        // Second, since what ggml keeps alive for its fusions depends on the order.
        const auto stock = reinterpret_cast<Optimize>(hooks.stock_backend_.events_and_optimizer[kOptimizeEntry]);
        if (stock) stock(self, graph, parameters);
    };
    backend.events_and_optimizer[kOptimizeEntry] = reinterpret_cast<void*>(optimize);
}

void DeviceHooks::add_layer(int number, int used, const std::vector<float>& profile) {
    layers_.emplace_back(number, std::min(used, int(profile.size())), profile);
}

void DeviceHooks::add_stack(const std::string& name, const std::string& path, uint64_t offset, size_t matrix_bytes) {
    std::vector<Stack>& stacks = layers_.back().stacks;
    if (stacks.size() == kMostStacks) throw std::runtime_error("a layer's experts have too many matrices");
    const bool is_cached = !HostExperts::is_tiered(layers_.back());  // or the file would fill the RAM that is left
    std::shared_ptr<tiers::File>& file = files_[{path, is_cached}];
    if (!file) file = std::make_shared<tiers::File>(path, is_cached);
    stacks.push_back({name, file, offset, matrix_bytes});
}

void DeviceHooks::open(Budget budget) {
    if (!pinned_) throw std::runtime_error("the engine's buffers were not reserved");
    Backend* upload_stream = stock_device_.init_backend(device_, nullptr);
    if (!upload_stream) throw std::runtime_error("ggml can't open the GPU");
    const auto residence_of = [this](const Tensor* tensor) {
        return residence_in(tensor->buffer ? tensor->buffer->buft : nullptr);
    };
    engine_ = std::make_unique<Engine>(std::exchange(layers_, {}), budget, upload_stream, driver_for(device_),
                                       residence_of, *pinned_, all_hooks().experts, settings(), report());
}

}  // namespace strata::gpu
