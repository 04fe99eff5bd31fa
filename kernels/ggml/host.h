// The functions of the ggml libraries that are already loaded in this process.
//
// They are looked up at run time, so the library links to nothing and can never pull in a second copy of ggml.
#pragma once

#include <string>

#include "ggml/abi.h"

namespace strata::ggml {

struct Host {
    const char* (*version)();
    const char* (*op_name)(Op);
    const TypeTraits* (*type_traits)(Type);
    const CpuTraits* (*cpu_traits)(Type);
    void (*cpu_init)();
    size_t (*device_count)();
    Device* (*device_at)(size_t);
    Device* (*device_by_type)(DeviceType);
    BufferType* (*cpu_buffer_type)();
    Buffer* (*cpu_buffer_from_pointer)(void*, size_t);
    void (*cpu_set_threads)(Backend*, int);
    void (*cpu_set_thread_pool)(Backend*, ThreadPool*);
    Plan (*graph_plan)(const Graph*, int threads, ThreadPool*);

    std::string problem;  // why this ggml can't be used; empty if it can
};

const Host& host();

// Null if the loaded ggml does not export it.
void* find_symbol(const char* name);

}  // namespace strata::ggml
