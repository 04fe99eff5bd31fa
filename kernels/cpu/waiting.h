// How compute threads wait for each other.
//
// A wait is nearly always over in microseconds, so a thread spins first. A longer one may mean that the awaited thread
// has been descheduled. The waiter then sleeps, which frees a core for it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace strata::cpu {

// Weights that a thread is about to read.
struct Upcoming {
    const uint8_t *next = nullptr, *end = nullptr;
};

// Memory would be idle during a wait. This prefetches from `weights`, until none are left or `value` is `wanted`.
void prefetch_until(const std::atomic<int>& value, int wanted, Upcoming& weights);

// Returns once `value` is `wanted`, which it must then stay.
void wait_for(const std::atomic<int>& value, int wanted);

// Call it after giving a value the state that threads wait for, with sequentially consistent order.
void wake_waiters();

// Use it for any short sleep. On Windows, the standard library's lasts until the next tick of a 15.6 ms timer, and this
// one ends within about half a millisecond of its time.
void nap(std::chrono::microseconds duration);

}  // namespace strata::cpu
