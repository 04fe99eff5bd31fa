// A queue of work that runs in order on a thread of its own, as a GPU's stream does.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace strata::tests {

class Stream {
public:
    Stream() : thread_([this] { serve(); }) {}

    ~Stream() {
        add(nullptr);
        thread_.join();
    }

    // Blocks while the queue is full, as a launch does.
    void add(std::function<void()> work) {
        if (recording) return recording->push_back(std::move(work));
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return queue_.size() < kDepth; });
        queue_.push_back(std::move(work));
        changed_.notify_all();
    }

    bool is_idle() {
        const std::lock_guard lock(mutex_);
        return queue_.empty();
    }

    void wait() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return queue_.empty(); });
    }

    std::vector<std::function<void()>>* recording = nullptr;  // takes the work in its place, while it is set

private:
    static constexpr size_t kDepth = 48;

    void serve() {
        std::unique_lock lock(mutex_);
        while (changed_.wait(lock, [this] { return !queue_.empty(); }), queue_.front()) {
            const std::function<void()>& work = queue_.front();
            lock.unlock();
            work();
            lock.lock();
            queue_.pop_front();
            changed_.notify_all();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::function<void()>> queue_;
    std::thread thread_;
};

}  // namespace strata::tests
