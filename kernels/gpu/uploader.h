// Copies experts to the GPU, on a stream of its own.
#pragma once

#include <condition_variable>
#include <mutex>

#include "gpu/driver.h"
#include "gpu/layer.h"
#include "gpu/status.h"

namespace strata::gpu {

// For one thread at a time.
class Uploader {
public:
    // Takes over `stream`. `memory` is any of the GPU's.
    Uploader(Backend* stream, const Memory& memory, Report& report);
    ~Uploader() { api().synchronize(stream()); }

    Backend* stream() const { return stream_.get(); }

    // Starts to copy experts into stacks of `count` at `place`. Returns why a read failed, or nothing. Zeros take the
    // place of what can't be read.
    std::string start(const Layer& layer, const std::vector<Move>& moves, uint8_t* place, int count);

private:
    void send(const uint8_t* pinned, Span target);
    std::string send_from_file(const tiers::File& file, uint64_t offset, Span target);

    std::unique_ptr<Backend, void (*)(Backend*)> stream_;
    const Memory& memory_;
    Report& report_;
    // What isn't pinned is read from the file, not the mapping, so that a failed read is an error and not a signal.
    Memory bounce_;
    std::vector<Marker> sent_;  // for each part of `bounce_`
    size_t turn_ = 0;
};

// Does swaps in the background. Of the threads that work during a step, only this and the launcher call the driver.
class Swapper {
public:
    Swapper(Uploader& uploader, Driver& driver, Report& report);
    ~Swapper();

    void add(Layer& layer, const std::vector<Move>& swaps);

    // Waits until every swap has ended. The uploader is then the caller's, until the next `add`.
    void drain();

private:
    using Batch = std::vector<std::pair<Layer*, Move>>;

    void serve();
    void copy(const Batch& batch);

    Uploader& uploader_;
    Driver& driver_;
    Report& report_;
    std::mutex mutex_;
    std::condition_variable changed_;
    Batch waiting_;
    bool busy_ = false, closing_ = false;
    std::thread thread_;
};

}  // namespace strata::gpu
