// The parts of ggml's binary interface that only the GPU engine uses. tests/gpu/abi_check.cpp compares them with the
// real headers.
#pragma once

#include <string>

#include "ggml/abi.h"

namespace strata::gpu {

using ggml::Backend, ggml::Buffer, ggml::BufferType, ggml::Device, ggml::Graph, ggml::Op, ggml::Status, ggml::Tensor;

constexpr auto kByteType = ggml::Type(24);
constexpr auto kFailed = Status(-1);
constexpr int kWarningLevel = 3, kErrorLevel = 4;

enum class Usage : int { Any = 0, Weights = 1, Compute = 2 };

struct Event {
    Device* device;
    void* context;
};

struct OptimizeParameters {
    void (*keep_until)(void* data, Tensor* kept, Tensor* until);
    void* data;
};

using Optimize = void (*)(Backend*, Graph*, OptimizeParameters*);

struct Feature {
    const char* name;  // null after the last
    const char* value;
};

using ListFeatures = const Feature* (*)(ggml::Registry*);

constexpr int kOptimizeEntry = 2;  // of Backend::events_and_optimizer
constexpr int kMaxSizeEntry = 0;   // of BufferType::sizing

struct Api {
    size_t (*bytes_of)(const Tensor*);
    void (*log)(int level, const char* format, ...);
    BufferType* (*host_buffer_type)(Device*);
    Buffer* (*allocate)(BufferType*, size_t);
    void (*free_buffer)(Buffer*);
    void* (*base_of)(Buffer*);
    size_t (*size_of)(Buffer*);
    Usage (*usage_of)(Buffer*);
    size_t (*room_for)(Buffer*, const Tensor*);
    void (*fill)(Tensor*, uint8_t value, size_t offset, size_t size);
    void (*download)(const Tensor*, void* to, size_t offset, size_t size);
    void (*upload)(Tensor*, const void* from, size_t offset, size_t size);
    void (*start_upload)(Backend*, Tensor*, const void* from, size_t offset, size_t size);
    void (*synchronize)(Backend*);
    Event* (*new_event)(Device*);
    void (*free_event)(Event*);
    void (*record)(Event*, Backend*);
    void (*await)(Event*);
    void (*hold_until)(Backend*, Event*);
};

// The functions of the ggml that is loaded. Throws std::runtime_error if one is missing.
const Api& api();

}  // namespace strata::gpu
