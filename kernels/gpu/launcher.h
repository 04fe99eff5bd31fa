// A thread that feeds the GPU's streams while the caller computes for it.
//
// Any call to the driver may block until the GPU has caught up, and the GPU may be waiting for the host. So the thread
// that the GPU waits for makes none.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace strata::gpu {

class Launcher {
public:
    Launcher() : thread_([this] { serve(); }) {}

    ~Launcher() {
        {
            const std::lock_guard lock(mutex_);
            closing_ = true;
        }
        changed_.notify_one();
        thread_.join();
    }

    // Tasks run in the order given.
    std::future<void> start(std::function<void()> work) {
        std::unique_lock lock(mutex_);
        std::future<void> ending = tasks_.emplace_back(std::move(work)).get_future();
        lock.unlock();
        changed_.notify_one();
        return ending;
    }

private:
    void serve() {
        for (;;) {
            std::unique_lock lock(mutex_);
            changed_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
            if (closing_) return;
            std::packaged_task<void()> task = std::move(tasks_.front());
            tasks_.pop_front();
            lock.unlock();
            task();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::packaged_task<void()>> tasks_;
    bool closing_ = false;
    std::thread thread_;
};

}  // namespace strata::gpu
