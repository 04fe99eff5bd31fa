// Copies experts to the GPU, on a stream of its own.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "gpu/driver.h"
#include "gpu/host_experts.h"
#include "gpu/status.h"
#include "tiers/reader.h"

namespace strata::gpu {

// For one thread at a time. What isn't pinned goes through `bounce`, in loads: one is sent while the next is read.
class Uploader {
public:
    // Takes over `stream`. `memory` is any of the GPU's, and `bounce` is whole pages of pinned memory.
    Uploader(Backend* stream, const Memory& memory, Span bounce, Report& report);
    ~Uploader() { api().synchronize(stream()); }

    Backend* stream() const { return stream_.get(); }

    void add(const Stacks& target, const std::vector<Transfer>& transfers);

    // Returns once all that was added is on the stream. Zeros take the place of what can't be read.
    Failure finish();

private:
    struct Load {
        Span room;
        Marker sent;
        size_t used = 0;
        std::deque<tiers::Read> reads = {};
        std::vector<Copy> copies = {};
    };

    void send(Copy copy);
    void send_pinned(const Stacks& target, const std::vector<Transfer>& transfers);
    void bounce(const Stack& stack, int expert, const Transfer::Part& part, uint8_t* to);
    uint8_t* room_for(size_t bytes);
    void flush(Load& load);

    std::unique_ptr<Backend, void (*)(Backend*)> stream_;
    const Memory& memory_;
    Report& report_;
    std::deque<Load> loads_;
    size_t turn_ = 0;  // the load that is being filled
    tiers::Reader reader_{true};
};

// Does swaps in the background. Of the threads that work during a step, only this and the launcher call the driver.
class Swapper {
public:
    Swapper(Uploader& uploader, Driver& driver, Report& report);
    ~Swapper();

    void add(Layer& layer, const std::vector<Transfer>& swaps);

    // Waits until every swap has ended. The uploader is then the caller's, until the next `add`.
    void drain();

private:
    using Batch = std::vector<std::pair<Layer*, Transfer>>;

    void serve();
    void copy(Batch batch);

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
