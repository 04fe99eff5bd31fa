// Memory, streams and events, which all come from ggml's backend for the GPU.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <stdexcept>

#include "ggml/export.h"
#include "gpu/abi.h"

namespace strata::gpu {

constexpr size_t aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }

struct Span {
    uint8_t* start = nullptr;
    size_t size = 0;

    uint8_t* end() const { return start + size; }
    bool overlaps(Span other) const { return size && other.size && start < other.end() && other.start < end(); }
    bool contains(Span other) const { return start <= other.start && other.end() <= end(); }
};

class Memory {
public:
    static Memory on_device(Device* device, size_t bytes) { return {device->get_buffer_type(device), bytes}; }
    static Memory pinned(Device* device, size_t bytes) { return {api().host_buffer_type(device), bytes}; }

    Buffer* buffer() const { return buffer_.get(); }
    size_t size() const { return api().size_of(buffer()); }

    template <class Item = uint8_t>
    Item* data() const {
        return static_cast<Item*>(api().base_of(buffer()));
    }

    // Shows any part of the same GPU's memory as a tensor, which is the only form that ggml copies to.
    Tensor bytes_at(Span span) const {
        Tensor tensor{};
        tensor.type = kByteType;
        tensor.buffer = buffer();
        tensor.data = span.start;
        std::fill_n(tensor.ne, 4, 1);
        std::fill_n(tensor.nb, 4, span.size);
        tensor.ne[0] = int64_t(span.size);
        tensor.nb[0] = 1;
        return tensor;
    }

    // Shows `used` ids for each token, packed at the start of the memory.
    Tensor as_ids(int used, int tokens) const {
        Tensor tensor = bytes_at({data(), used * tokens * sizeof(int32_t)});
        tensor.type = ggml::Type::I32;
        tensor.ne[0] = used, tensor.ne[1] = tokens;
        tensor.nb[0] = sizeof(int32_t), tensor.nb[1] = used * sizeof(int32_t);
        return tensor;
    }

    void clear(Span span) const {
        Tensor tensor = bytes_at(span);
        api().fill(&tensor, 0, 0, span.size);
    }

private:
    Memory(BufferType* type, size_t bytes) : buffer_(type ? api().allocate(type, bytes) : nullptr, api().free_buffer) {
        if (type && !buffer_) throw std::bad_alloc();
        // When pinning fails, ggml hands out ordinary memory.
        if (!type || buffer_->buft != type) throw ggml::PinningRefused();
    }

    std::unique_ptr<Buffer, void (*)(Buffer*)> buffer_;
};

class Marker {
public:
    explicit Marker(Device* device) : event_(api().new_event(device), api().free_event) {
        if (!event_) throw std::runtime_error("this build of ggml has no events for the GPU");
    }

    void place(Backend* stream) { api().record(event_.get(), stream); }

    // Neither waits if the marker has never been placed.
    void hold(Backend* stream) { api().hold_until(stream, event_.get()); }
    void await() { api().await(event_.get()); }

private:
    std::unique_ptr<Event, void (*)(Event*)> event_;
};

}  // namespace strata::gpu
