#include "cuda/api.h"

#include <stdexcept>
#include <string>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace strata::cuda {
namespace {

// ggml has loaded the driver by now. Asking for that copy alone rules out a second one, with contexts of its own.
void* find_function(const char* name) {
#ifdef _WIN32
    static const HMODULE driver = GetModuleHandleA("nvcuda.dll");
    void* function = driver ? reinterpret_cast<void*>(GetProcAddress(driver, name)) : nullptr;
#else
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* function = driver ? dlsym(driver, name) : nullptr;
#endif
    if (!driver) throw std::runtime_error("llama.cpp has not loaded NVIDIA's driver");
    if (!function) throw std::runtime_error(std::string("NVIDIA's driver is too old to have ") + name);
    return function;
}

Api find_api() {
    Api found{};
#define STRATA_BIND(name, ...) found.name = reinterpret_cast<decltype(found.name)>(find_function(#name));
    STRATA_CUDA_FUNCTIONS(STRATA_BIND)
    return found;
}

}  // namespace

const Api& api() {
    static const Api found = find_api();
    return found;
}

void check(Result status, const char* purpose) {
    if (status == kSuccess) return;
    const char* text = nullptr;
    api().cuGetErrorString(status, &text);
    const std::string reason = text ? text : "error " + std::to_string(status);
    throw std::runtime_error(std::string("CUDA failed to ") + purpose + ": " + reason);
}

}  // namespace strata::cuda
