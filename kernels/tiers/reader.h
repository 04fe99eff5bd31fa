// Reads from files in the background. Safe to use from several threads.
//
// Every core is busy computing, so a thread that is woken to start a read may not run until the computing is over.
// Where the system has a queue for reads, the first of a batch therefore go straight to it. Threads take the rest.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "tiers/system_queue.h"

namespace strata::tiers {

class Reader {
public:
    explicit Reader(bool use_system_queue);
    ~Reader();

    // Each must stay where it is, and be waited for before it is started again.
    void start(const std::vector<Read*>& reads);

    // Takes note of the reads that have ended.
    void poll();

    void wait(const Read& read);

    // Whether `take_error` has one to give.
    bool has_failed();

    // Why a read has failed since the last call, or empty. It gave zeros.
    std::string take_error();

private:
    void perform(Read& read);
    void serve();

    std::mutex queue_mutex_;
    SystemQueue queue_;

    std::mutex mutex_;
    std::condition_variable wanted_, arrived_;
    std::deque<Read*> waiting_;
    std::string error_;
    bool closing_ = false;
    std::vector<std::thread> threads_;
};

}  // namespace strata::tiers
