#include "ggml/host.h"

#include <cstring>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace strata::ggml {

void* find_symbol(const char* name) {
#ifdef _WIN32
    for (const char* library :
         {"ggml.dll", "ggml-base.dll", "ggml-cpu.dll", "libggml.dll", "libggml-base.dll", "libggml-cpu.dll"}) {
        const HMODULE module = GetModuleHandleA(library);
        if (const FARPROC symbol = module ? GetProcAddress(module, name) : nullptr) {
            return reinterpret_cast<void*>(symbol);
        }
    }
    return nullptr;
#else
    return dlsym(RTLD_DEFAULT, name);
#endif
}

namespace {

std::string mismatch(const Host& found) {
    if (std::strcmp(found.version(), kVersion) != 0) {
        return std::string("it was built for ggml ") + kVersion + ", and ggml " + found.version() + " is loaded";
    }
    // Operations get renumbered without a change of version. GLU is near the end, so it moves when any other does.
    if (std::strcmp(found.op_name(Op::Glu), "GLU") != 0) return "the loaded ggml numbers its operations differently";
    return "";
}

Host find_host() {
    Host found{};
    const auto bind = [&found](auto& function, const char* name) {
        function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(find_symbol(name));
        if (!function) found.problem = std::string("the loaded ggml has no ") + name;
    };
    bind(found.version, "ggml_version");
    bind(found.op_name, "ggml_op_name");
    bind(found.type_traits, "ggml_get_type_traits");
    bind(found.cpu_traits, "ggml_get_type_traits_cpu");
    bind(found.cpu_init, "ggml_cpu_init");
    bind(found.device_count, "ggml_backend_dev_count");
    bind(found.device_at, "ggml_backend_dev_get");
    bind(found.device_by_type, "ggml_backend_dev_by_type");
    bind(found.cpu_buffer_type, "ggml_backend_cpu_buffer_type");
    bind(found.cpu_buffer_from_pointer, "ggml_backend_cpu_buffer_from_ptr");
    bind(found.cpu_set_threads, "ggml_backend_cpu_set_n_threads");
    bind(found.cpu_set_thread_pool, "ggml_backend_cpu_set_threadpool");
    bind(found.graph_plan, "ggml_graph_plan");
    if (found.problem.empty()) found.problem = mismatch(found);
    if (found.problem.empty()) found.cpu_init();
    return found;
}

}  // namespace

const Host& host() {
    static const Host found = find_host();
    return found;
}

}  // namespace strata::ggml
