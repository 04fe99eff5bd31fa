// Registers Strata with ggml.
//
// There are two devices, because llama.cpp asks one question of a device to place both weights and results.
// "Strata" computes, in the CPU's own buffers, so that nothing is copied at a hand-over. "StrataWeights" computes
// nothing: its buffer type wraps the mapped file, which keeps llama.cpp from repacking those weights into a copy.
#include <cstring>

#include "ggml/claims.h"
#include "ggml/executor.h"
#include "ggml/host.h"
#include "ggml/state.h"
#include "ggml/tensors.h"

namespace strata::ggml {
namespace {

constexpr uint8_t kGuid[16] = {'s',  't',  'r',  'a',  't',  'a',  0x9c, 0x31,
                               0x5e, 0x07, 0xd2, 0x4b, 0xa8, 0x66, 0x1f, 0xe3};

Registry registry;
Device devices[2];
BufferType mapped_type;

Executor& executor(Backend* backend) { return *static_cast<Executor*>(backend->context); }

Backend* make_backend(Device* device, const char*) {
    Device* cpu = host().device_by_type(DeviceType::Cpu);
    auto* backend = new Backend{};
    backend->guid = &kGuid;
    backend->get_name = [](Backend* self) { return self->device->get_name(self->device); };
    backend->free = [](Backend* self) {
        delete &executor(self);
        delete self;
    };
    backend->graph_compute = [](Backend* self, Graph* graph) {
        return executor(self).compute(*graph, state().thread_pool);
    };
    backend->device = device;
    backend->context = new Executor(cpu->init_backend(cpu, nullptr));
    return backend;
}

Buffer* adopt(Buffer* cpu_buffer) {
    if (cpu_buffer) cpu_buffer->buft = &mapped_type;
    return cpu_buffer;
}

BufferType make_mapped_type(Device* device) {
    BufferType type{};
    type.get_name = [](BufferType*) { return "Strata_Mapped"; };
    type.alloc_buffer = [](BufferType*, size_t size) {
        BufferType* cpu = host().cpu_buffer_type();
        return adopt(cpu->alloc_buffer(cpu, size));
    };
    type.get_alignment = [](BufferType*) { return host().cpu_buffer_type()->get_alignment(host().cpu_buffer_type()); };
    type.is_host = [](BufferType*) { return true; };
    type.device = device;
    return type;
}

Device make_compute_device() {
    Device device{};
    device.get_name = [](Device*) { return "Strata"; };
    device.get_description = [](Device*) { return cpu::describe(cpu::best_instructions()); };
    device.get_memory = [](Device*, size_t* free, size_t* total) { *free = *total = 0; };
    device.get_type = [](Device*) { return DeviceType::Accelerator; };
    device.get_props = [](Device* self, DeviceProperties* properties) {
        *properties = {};
        properties->name = self->get_name(self);
        properties->description = self->get_description(self);
        properties->type = DeviceType::Accelerator;
        properties->caps.buffer_from_host_ptr = self->buffer_from_host_ptr != nullptr;
        properties->caps.mmap_support = true;
    };
    device.init_backend = make_backend;
    device.get_buffer_type = [](Device*) { return host().cpu_buffer_type(); };
    device.supports_op = [](Device*, const Tensor* node) { return claims_operation(node); };
    device.supports_buft = [](Device*, BufferType* type) { return type->is_host && type->is_host(type); };
    device.reg = &registry;
    return device;
}

Device make_weights_device() {
    Device device = make_compute_device();
    device.get_name = [](Device*) { return "StrataWeights"; };
    device.get_buffer_type = [](Device*) { return &mapped_type; };
    device.buffer_from_host_ptr = [](Device*, void* data, size_t size, size_t) {
        return adopt(host().cpu_buffer_from_pointer(data, size));
    };
    // The loader asks about weights that have no data yet; the scheduler asks about loaded ones.
    device.supports_op = [](Device*, const Tensor* node) { return claims_weights(node) && !node->src[0]->data; };
    return device;
}

void* find_extension(Registry*, const char* name) {
    void (*set_threads)(Backend*, int) = [](Backend* backend, int threads) { executor(backend).set_threads(threads); };
    return std::strcmp(name, "ggml_backend_set_n_threads") == 0 ? reinterpret_cast<void*>(set_threads) : nullptr;
}

Registry* make_registry() {
    devices[0] = make_compute_device();
    devices[1] = make_weights_device();
    mapped_type = make_mapped_type(&devices[1]);
    registry.api_version = kBackendApiVersion;
    registry.get_name = [](Registry*) { return "Strata"; };
    registry.get_device_count = [](Registry*) { return std::size(devices); };
    registry.get_device = [](Registry*, size_t index) { return &devices[index]; };
    registry.get_proc_address = find_extension;
    return &registry;
}

}  // namespace

Registry* backend_registry() {
    static Registry* const made = host().problem.empty() ? make_registry() : nullptr;
    return made;
}

}  // namespace strata::ggml
