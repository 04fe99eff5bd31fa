#include "gpu/abi.h"

#include <stdexcept>

#include "ggml/host.h"

namespace strata::gpu {
namespace {

Api find_api() {
    Api found{};
    const auto bind = [](auto& function, const char* name) {
        function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(ggml::find_symbol(name));
        if (!function) throw std::runtime_error(std::string("the loaded ggml has no ") + name);
    };
    bind(found.bytes_of, "ggml_nbytes");
    bind(found.log, "ggml_log_internal");
    bind(found.host_buffer_type, "ggml_backend_dev_host_buffer_type");
    bind(found.allocate, "ggml_backend_buft_alloc_buffer");
    bind(found.free_buffer, "ggml_backend_buffer_free");
    bind(found.base_of, "ggml_backend_buffer_get_base");
    bind(found.size_of, "ggml_backend_buffer_get_size");
    bind(found.usage_of, "ggml_backend_buffer_get_usage");
    bind(found.room_for, "ggml_backend_buffer_get_alloc_size");
    bind(found.fill, "ggml_backend_tensor_memset");
    bind(found.download, "ggml_backend_tensor_get");
    bind(found.upload, "ggml_backend_tensor_set");
    bind(found.start_upload, "ggml_backend_tensor_set_async");
    bind(found.synchronize, "ggml_backend_synchronize");
    bind(found.new_event, "ggml_backend_event_new");
    bind(found.free_event, "ggml_backend_event_free");
    bind(found.record, "ggml_backend_event_record");
    bind(found.await, "ggml_backend_event_synchronize");
    bind(found.hold_until, "ggml_backend_event_wait");
    return found;
}

}  // namespace

const Api& api() {
    static const Api found = find_api();
    return found;
}

}  // namespace strata::gpu
