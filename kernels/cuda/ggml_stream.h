// Finds the stream in a ggml_backend_cuda_context, which is the only way to it. That struct starts:
//
//     int device;  std::string name;  cudaEvent_t copy_event;  cudaStream_t streams[16][8];
//
// The string's size depends on the C++ library that ggml was built with, which need not be Strata's. A name such as
// "CUDA0" is short enough to be kept inside the string, and each library keeps it at another place, which gives it
// away.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

namespace strata::cuda {

constexpr int kMostDevices = 16, kStreamsPerDevice = 8;

// In bytes. The length's low byte is at `length_at`, and counts in steps of `length_unit`.
struct StringLayout {
    size_t size, text_at, length_at, length_unit;
};

constexpr StringLayout kStringLayouts[] = {
    {32, 16, 8, 1},  // libstdc++, of GCC and MinGW
    {32, 0, 16, 1},  // Visual C++, unless it is a debug build
    {24, 1, 0, 2},   // libc++, of Clang and Zig
};

// `name` is what the backend's get_name returns. Throws std::runtime_error rather than guess.
inline void* ggml_stream(const void* context, const char* name) {
    const auto* string = static_cast<const char*>(context) + sizeof(void*);
    const int device = *static_cast<const int*>(context);
    for (const StringLayout& layout : kStringLayouts) {
        if (name != string + layout.text_at) continue;
        if (uint8_t(string[layout.length_at]) != std::strlen(name) * layout.length_unit) break;
        if (device < 0 || device >= kMostDevices) break;
        const auto* streams = reinterpret_cast<void* const*>(string + layout.size + sizeof(void*));
        if (void* stream = streams[device * kStreamsPerDevice]) return stream;
        throw std::runtime_error("ggml's CUDA backend has no stream");
    }
    throw std::runtime_error(
        "can't find the stream of ggml's CUDA backend, which was built with an unknown C++ library");
}

}  // namespace strata::cuda
