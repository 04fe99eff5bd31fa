// How much of a batch's time goes to waiting for the disk.
#pragma once

#include <atomic>
#include <chrono>

namespace strata::tiers {

class StallTimer {
public:
    // Any thread may call it. Waits that overlap count once.
    template <class Wait>
    void time(Wait wait) {
        if (waiting_++ == 0) stalled_ -= now();
        wait();
        if (--waiting_ == 0) stalled_ += now();
    }

    // The share of the time since the last call. No thread may be waiting.
    float take_share() {
        const Ticks start = start_;
        start_ = now();
        return float(stalled_.exchange(0)) / float(start_ - start + 1);
    }

private:
    using Ticks = std::chrono::steady_clock::rep;

    static Ticks now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

    Ticks start_ = now();
    std::atomic<Ticks> stalled_{0};
    std::atomic<int> waiting_{0};
};

}  // namespace strata::tiers
