// For the functions of the library's C interface.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#ifdef _WIN32
#define STRATA_EXPORT extern "C" __declspec(dllexport)
#else
#define STRATA_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace strata::ggml {

// What a function that can fail returns. The numbers are part of the C interface.
enum class Code { Ok, Broken, OutOfMemory, Unreadable, Late, PinningRefused };

struct Failure {
    Code code = Code::Ok;
    std::string reason;

    explicit operator bool() const { return code != Code::Ok; }
};

// `reason` is empty if every read has worked.
inline Failure read_failure(const std::string& reason) {
    return {reason.empty() ? Code::Ok : Code::Unreadable, reason};
}

struct PinningRefused : std::runtime_error {
    PinningRefused() : std::runtime_error("the system refuses to pin memory") {}
};

// Call it in a catch block.
inline Failure current_failure() {
    try {
        throw;
    } catch (const std::bad_alloc&) {
        return {Code::OutOfMemory, "can't allocate memory for experts"};
    } catch (const PinningRefused& error) {
        return {Code::PinningRefused, error.what()};
    } catch (const std::exception& error) {
        return {Code::Broken, error.what()};
    }
}

// The reason for the last code that `attempt` returned.
inline std::string& last_reason() {
    static std::string reason;
    return reason;
}

// The code of the Failure that `action` returns, or of what it throws.
template <class Action>
Code attempt(Action action) {
    Failure failure;
    try {
        failure = action();
    } catch (const std::exception&) {
        failure = current_failure();
    }
    last_reason() = failure.reason;
    return failure.code;
}

}  // namespace strata::ggml
