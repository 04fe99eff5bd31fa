// Linux's asynchronous reads. Elsewhere, or where a sandbox forbids them, the queue takes nothing.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "tiers/catalog.h"

namespace strata::tiers {

// The arguments of File::read, and how far it has got.
struct Read {
    enum State { kDone, kInSystemQueue, kForThread };

    const File* file = nullptr;
    uint8_t* destination = nullptr;
    uint64_t offset = 0;
    size_t size = 0;
    size_t least = 0;
    std::atomic<State> state{kDone};

    bool is_done() const { return state == kDone; }
};

// For one thread at a time.
class SystemQueue {
public:
    explicit SystemQueue(int depth);
    SystemQueue(const SystemQueue&) = delete;
    ~SystemQueue();

    // Starts the first few, and returns how many.
    size_t submit(const std::vector<Read*>& reads);

    // The reads that have ended since the last call, each with whether it got all that it needs.
    std::vector<std::pair<Read*, bool>> poll();

private:
    [[maybe_unused]] size_t depth_, under_way_ = 0;
    [[maybe_unused]] unsigned long context_ = 0;
};

}  // namespace strata::tiers
