// A thread that feeds the GPU's stream while the caller answers it.
//
// Any call to the driver may block until the GPU has caught up, and the GPU may be waiting for the host. So the thread
// that the GPU waits for makes none.
#pragma once

#include <condition_variable>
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

    // One task at a time.
    std::future<void> start(std::function<void()> work) {
        std::unique_lock lock(mutex_);
        task_ = std::packaged_task<void()>(std::move(work));
        std::future<void> ending = task_.get_future();
        lock.unlock();
        changed_.notify_one();
        return ending;
    }

private:
    void serve() {
        for (;;) {
            std::unique_lock lock(mutex_);
            changed_.wait(lock, [this] { return closing_ || task_.valid(); });
            if (closing_) return;
            std::packaged_task<void()> task = std::move(task_);
            lock.unlock();
            task();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::packaged_task<void()> task_;
    bool closing_ = false;
    std::thread thread_;
};

}  // namespace strata::gpu
