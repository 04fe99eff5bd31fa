#include "gpu/uploader.h"

#include <utility>

namespace strata::gpu {
namespace {

using tiers::kPage, tiers::round_up;

constexpr size_t kLoads = 4;

}  // namespace

Uploader::Uploader(Backend* stream, const Memory& memory, Span bounce, Report& report)
    : stream_(stream, [](Backend* backend) { backend->free(backend); }), memory_(memory), report_(report) {
    const size_t bytes = bounce.size / kLoads / kPage * kPage;
    while (loads_.size() < kLoads) {
        loads_.push_back({{bounce.start + loads_.size() * bytes, bytes}, Marker(stream->device)});
    }
    api().synchronize(stream);
}

void Uploader::send(Copy copy) {
    if (!copy.bytes) return;
    Tensor tensor = memory_.bytes_at({copy.to, copy.bytes});
    api().start_upload(stream(), &tensor, copy.from, 0, copy.bytes);
    report_.count(kBytes, copy.bytes);
}

// Neighbours in one stack go as one copy.
void Uploader::send_pinned(const Stacks& target, const std::vector<Transfer>& transfers) {
    for (size_t index = 0; index < kMostStacks; ++index) {
        Copy run{};
        for (const Transfer& transfer : transfers) {
            if (index >= transfer.parts.size() || !transfer.parts[index].on_bus) continue;
            const Transfer::Part& part = transfer.parts[index];
            const Copy next{part.memory, transfer.target_of(part, target), part.bytes};
            if (run.from + run.bytes == next.from && run.to + run.bytes == next.to) {
                run.bytes += next.bytes;
            } else {
                send(std::exchange(run, next));
            }
        }
        send(run);
    }
}

void Uploader::flush(Load& load) {
    if (load.copies.empty()) return;
    for (const tiers::Read& read : load.reads) reader_.wait(read);
    for (const Copy& copy : load.copies) send(copy);
    load.sent.place(stream());
    load.reads.clear();
    load.copies.clear();
}

uint8_t* Uploader::room_for(size_t bytes) {
    if (loads_[turn_].used + bytes > loads_[turn_].room.size) {
        flush(loads_[(turn_ + kLoads - 1) % kLoads]);
        turn_ = (turn_ + 1) % kLoads;
        loads_[turn_].sent.await();
        loads_[turn_].used = 0;
    }
    Load& load = loads_[turn_];
    return load.room.start + std::exchange(load.used, load.used + round_up(bytes, kPage));
}

// Reads are in whole pages, as they must be to bypass the system's cache.
void Uploader::bounce(const Stack& stack, int expert, const Transfer::Part& part, uint8_t* to) {
    const size_t longest = loads_[0].room.size / 4;
    for (size_t done = 0; done < part.bytes; done += longest) {
        const size_t bytes = std::min(longest, part.bytes - done);
        const uint64_t offset = stack.offset + expert * stack.matrix_bytes + part.offset + done;
        const size_t lead = part.memory ? 0 : offset % kPage;
        uint8_t* room = room_for(lead + bytes);
        loads_[turn_].copies.push_back({room + lead, to + done, bytes});
        if (part.memory) {
            std::memcpy(room, part.memory + done, bytes);
            continue;
        }
        tiers::Read& read = loads_[turn_].reads.emplace_back();
        read.file = stack.file.get();
        read.destination = room;
        read.offset = offset - lead;
        read.least = lead + bytes;
        read.size = round_up(read.least, kPage);
        if (!stack.file->is_cached()) tiers::count(tiers::kDiskBytes, read.size);
        reader_.start({&read});
    }
}

void Uploader::add(const Stacks& target, const std::vector<Transfer>& transfers) {
    send_pinned(target, transfers);  // first, so that the bus works while the rest is read
    for (const Transfer& transfer : transfers) {
        for (const Transfer::Part& part : transfer.parts) {
            if (part.on_bus) continue;
            bounce(target.layer->stacks[part.stack], transfer.move.expert, part, transfer.target_of(part, target));
        }
    }
}

Failure Uploader::finish() {
    flush(loads_[(turn_ + kLoads - 1) % kLoads]);
    flush(loads_[turn_]);
    return ggml::read_failure(reader_.take_error());
}

Swapper::Swapper(Uploader& uploader, Driver& driver, Report& report)
    : uploader_(uploader), driver_(driver), report_(report), thread_([this] { serve(); }) {}

Swapper::~Swapper() {
    {
        const std::lock_guard lock(mutex_);
        closing_ = true;
    }
    changed_.notify_all();
    thread_.join();
}

void Swapper::add(Layer& layer, const std::vector<Transfer>& swaps) {
    if (swaps.empty()) return;
    {
        const std::lock_guard lock(mutex_);
        for (const Transfer& swap : swaps) waiting_.emplace_back(&layer, swap);
    }
    changed_.notify_all();
}

void Swapper::drain() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return waiting_.empty() && !busy_; });
}

void Swapper::serve() {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, [this] { return closing_ || !waiting_.empty(); }), !closing_) {
        Batch batch = std::exchange(waiting_, {});
        busy_ = true;
        lock.unlock();
        copy(std::move(batch));
        lock.lock();
        busy_ = false;
        changed_.notify_all();
    }
}

// A swap that fails leaves its slot empty, and no result depends on it.
void Swapper::copy(Batch batch) {
    bool whole = false;
    try {
        for (const auto& [layer, swap] : batch) uploader_.add(slots_of(*layer), {swap});
        const Failure failure = uploader_.finish();
        driver_.sleep_until_idle(uploader_.stream());  // a synchronization would spin, on a core that computes misses
        whole = !failure;
    } catch (const std::exception&) {  // the next step meets the same fault, and reports it
    }
    for (const auto& [layer, swap] : batch) layer->table.end_swap(swap.move.to, whole);
    report_.count(whole ? kSwaps : kFailedSwaps, batch.size());
}

}  // namespace strata::gpu
