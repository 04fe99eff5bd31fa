#include "tiers/reader.h"

#include <cstring>
#include <stdexcept>
#include <utility>

namespace strata::tiers {
namespace {

constexpr int kThreads = 6;  // enough to keep an NVMe drive's queue from running dry
constexpr int kQueued = 64;  // few enough that the drive's own queue takes them all without blocking

}  // namespace

Reader::Reader(bool use_system_queue) : queue_(use_system_queue ? kQueued : 0) {
    for (int thread = 0; thread < kThreads; ++thread) threads_.emplace_back([this] { serve(); });
}

Reader::~Reader() {
    {
        const std::lock_guard lock(mutex_);
        closing_ = true;
    }
    wanted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
}

void Reader::start(const std::vector<Read*>& reads) {
    if (reads.empty()) return;
    const std::lock_guard no_polling(queue_mutex_);
    const size_t queued = queue_.submit(reads);
    for (size_t index = 0; index < reads.size(); ++index) {
        reads[index]->state.store(index < queued ? Read::kInSystemQueue : Read::kForThread);
    }
    if (queued == reads.size()) return;
    {
        const std::lock_guard lock(mutex_);
        waiting_.insert(waiting_.end(), reads.begin() + queued, reads.end());
    }
    wanted_.notify_all();
}

void Reader::poll() {
    const std::unique_lock lock(queue_mutex_, std::try_to_lock);
    if (!lock) return;
    for (const auto& [ended, whole] : queue_.poll()) {
        if (!whole) perform(*ended);  // which gets the rest, or the reason
        ended->state = Read::kDone;
    }
}

void Reader::wait(const Read& read) {
    while (read.state == Read::kInSystemQueue) {
        poll();
        if (read.state == Read::kInSystemQueue) std::this_thread::yield();
    }
    if (read.state == Read::kDone) return;
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return read.state == Read::kDone; });
}

void Reader::perform(Read& read) {
    try {
        read.file->read(read.destination, read.offset, read.size, read.least);
    } catch (const std::runtime_error& failure) {
        std::memset(read.destination, 0, read.size);  // stray bytes could leave NaNs in the KV cache
        const std::lock_guard lock(mutex_);
        if (error_.empty()) error_ = failure.what();
    }
}

void Reader::serve() {
    std::unique_lock lock(mutex_);
    while (true) {
        wanted_.wait(lock, [this] { return closing_ || !waiting_.empty(); });
        if (closing_) return;
        Read& read = *waiting_.front();
        waiting_.pop_front();
        lock.unlock();
        perform(read);
        lock.lock();
        read.state = Read::kDone;
        arrived_.notify_all();
    }
}

bool Reader::has_failed() {
    const std::lock_guard lock(mutex_);
    return !error_.empty();
}

std::string Reader::take_error() {
    const std::lock_guard lock(mutex_);
    return std::exchange(error_, {});
}

}  // namespace strata::tiers
