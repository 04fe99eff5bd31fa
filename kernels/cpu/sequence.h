// Jobs that run one after another, with no barrier between them.
//
// A barrier waits for every thread. Here a job waits only for those that are working on it, so a thread that arrives
// late, or has slept, finds the jobs that it missed done, and joins the one in hand.
#pragma once

#include <deque>
#include <memory>

#include "cpu/job.h"

namespace strata::cpu {

class Sequence {
public:
    void add(std::unique_ptr<Job> job) { steps_.emplace_back().job = std::move(job); }

    size_t workspace_bytes(int threads) const {
        size_t most = 0;
        for (const Step& step : steps_) most = std::max(most, step.job->workspace_bytes(threads));
        return most;
    }

    void attach(uint8_t* workspace) {
        for (Step& step : steps_) step.job->attach(workspace);
    }

    // Returns when every job is done.
    void run(int thread) {
        for (Step& step : steps_) {
            if (step.enter()) {
                step.job->run(thread);
                step.leave();
            }
            wait_for(step.state, Step::kClosed);
        }
    }

private:
    // The first thread to leave a job closes it, as by then every task has been taken.
    struct alignas(kCacheLine) Step {
        static constexpr int kClosed = 1 << 30;
        std::atomic<int> state{0};  // the threads inside, and perhaps kClosed
        std::unique_ptr<Job> job;

        bool enter() {
            int seen = state.load(std::memory_order_relaxed);
            while (!(seen & kClosed) && !state.compare_exchange_weak(seen, seen + 1)) continue;
            return !(seen & kClosed);
        }

        void leave() {
            int seen = state.load(std::memory_order_relaxed);
            while (!state.compare_exchange_weak(seen, (seen - 1) | kClosed)) continue;
            if ((seen | kClosed) == (kClosed | 1)) wake_waiters();
        }
    };

    std::deque<Step> steps_;
};

}  // namespace strata::cpu
