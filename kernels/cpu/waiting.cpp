#include "cpu/waiting.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cpu/job.h"

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif
#ifdef _WIN32
#include <windows.h>
#endif

namespace strata::cpu {
namespace {

// Several times what it costs to wake a thread, and a small part of a time slice.
constexpr std::chrono::microseconds kLongestSpin{200};

constexpr size_t kPrefetchStep = 1024;  // bytes between looks at the value

// One for all waits, as sleeping is rare.
struct alignas(kCacheLine) Sleepers {
    std::atomic<int> count{0};
    std::mutex mutex;
    std::condition_variable changed;
} sleepers;

void prefetch(const uint8_t* address) {
#if defined(__x86_64__) || defined(_M_X64)
    _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1);
#elif defined(__GNUC__)
    __builtin_prefetch(address, 0, 2);
#endif
}

bool spin_for(const std::atomic<int>& value, int wanted) {
    for (int spins = 0; spins < 64; ++spins) {
        if (value.load(std::memory_order_acquire) == wanted) return true;
#if defined(__x86_64__) || defined(_M_X64)
        _mm_pause();
#endif
    }
    return false;
}

}  // namespace

void prefetch_until(const std::atomic<int>& value, int wanted, Upcoming& weights) {
    while (weights.next < weights.end && value.load(std::memory_order_relaxed) != wanted) {
        const size_t step = std::min<size_t>(kPrefetchStep, weights.end - weights.next);
        for (size_t offset = 0; offset < step; offset += kCacheLine) prefetch(weights.next + offset);
        weights.next += step;
    }
}

void wait_for(const std::atomic<int>& value, int wanted) {
    using Clock = std::chrono::steady_clock;
    if (spin_for(value, wanted)) return;
    for (const auto end = Clock::now() + kLongestSpin; Clock::now() < end;) {
        if (spin_for(value, wanted)) return;
    }
    std::unique_lock lock(sleepers.mutex);
    ++sleepers.count;
    sleepers.changed.wait(lock, [&] { return value == wanted; });
    --sleepers.count;
}

void wake_waiters() {
    if (sleepers.count == 0) return;
    const std::lock_guard lock(sleepers.mutex);
    sleepers.changed.notify_all();
}

void nap(std::chrono::microseconds duration) {
#ifdef _WIN32
    constexpr DWORD kHighResolution = 2;  // CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, since Windows 10 version 1803
    if (const HANDLE timer = CreateWaitableTimerExW(nullptr, nullptr, kHighResolution, TIMER_ALL_ACCESS)) {
        LARGE_INTEGER due;
        due.QuadPart = -10 * duration.count();  // in units of 100 ns. A negative time counts from now.
        if (SetWaitableTimer(timer, &due, 0, nullptr, nullptr, FALSE)) WaitForSingleObject(timer, INFINITE);
        CloseHandle(timer);
        return;
    }
#endif
    std::this_thread::sleep_for(duration);
}

}  // namespace strata::cpu
