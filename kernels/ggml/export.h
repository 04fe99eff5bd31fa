// For the functions of the library's C interface.
#pragma once

#include <stdexcept>
#include <string>

#ifdef _WIN32
#define STRATA_EXPORT extern "C" __declspec(dllexport)
#else
#define STRATA_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace strata::ggml {

// What `action` returns, or why it threw. The text lasts until the next call.
template <class Action>
const char* attempt(Action action) {
    static std::string reason;
    try {
        reason = action();
    } catch (const std::bad_alloc&) {
        reason = "can't allocate memory for experts";
    } catch (const std::exception& error) {
        reason = error.what();
    }
    return reason.c_str();
}

}  // namespace strata::ggml
