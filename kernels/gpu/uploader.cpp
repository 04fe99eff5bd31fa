#include "gpu/uploader.h"

#include <utility>

namespace strata::gpu {
namespace {

constexpr size_t kBounceBytes = 4 << 20, kBounces = 4;

}  // namespace

Uploader::Uploader(Backend* stream, const Memory& memory, Report& report)
    : stream_(stream, [](Backend* backend) { backend->free(backend); }),
      memory_(memory),
      report_(report),
      bounce_(Memory::pinned(stream->device, kBounces * kBounceBytes)) {
    while (sent_.size() < kBounces) sent_.emplace_back(stream->device);
    api().synchronize(stream);
}

void Uploader::send(const uint8_t* pinned, Span target) {
    Tensor tensor = memory_.bytes_at(target);
    api().start_upload(stream(), &tensor, pinned, 0, target.size);
    report_.count(kBytes, target.size);
}

std::string Uploader::send_from_file(const tiers::File& file, uint64_t offset, Span target) {
    std::string failure;
    for (size_t done = 0; done < target.size; done += kBounceBytes, turn_ = (turn_ + 1) % kBounces) {
        const size_t bytes = std::min(kBounceBytes, target.size - done);
        uint8_t* bounce = bounce_.data() + turn_ * kBounceBytes;
        sent_[turn_].await();
        try {
            file.read(bounce, offset + done, bytes, bytes);
        } catch (const std::runtime_error& error) {
            failure = error.what();
            std::memset(bounce, 0, bytes);
        }
        send(bounce, {target.start + done, bytes});
        sent_[turn_].place(stream());
    }
    return failure;
}

std::string Uploader::start(const Layer& layer, const std::vector<Move>& moves, uint8_t* place, int count) {
    std::string failure;
    for (size_t index = 0; index < layer.stacks.size(); ++index) {
        const Stack& stack = layer.stacks[index];
        for (auto first = moves.begin(), last = first; first != moves.end(); first = last + 1) {
            const auto is_gap = [](Move one, Move next) { return next.from != one.from + 1 || next.to != one.to + 1; };
            last = std::min(std::adjacent_find(first, moves.end(), is_gap), moves.end() - 1);
            const size_t offset = first->from * stack.matrix_bytes;
            const Span target{place + layer.stack_offset(index, count) + first->to * stack.matrix_bytes,
                              (last + 1 - first) * stack.matrix_bytes};
            if (stack.pinned) {
                send(stack.pinned + offset, target);
            } else if (std::string reason = send_from_file(*stack.file, stack.offset + offset, target);
                       !reason.empty()) {
                failure = reason;
            }
        }
    }
    return failure;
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

void Swapper::add(Layer& layer, const std::vector<Move>& swaps) {
    if (swaps.empty()) return;
    {
        const std::lock_guard lock(mutex_);
        for (const Move swap : swaps) waiting_.emplace_back(&layer, swap);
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
        const Batch batch = std::exchange(waiting_, {});
        busy_ = true;
        lock.unlock();
        copy(batch);
        lock.lock();
        busy_ = false;
        changed_.notify_all();
    }
}

// A swap that fails leaves its slot empty, and no result depends on it.
void Swapper::copy(const Batch& batch) {
    std::vector<bool> whole;
    try {
        for (const auto& [layer, swap] : batch) {
            whole.push_back(uploader_.start(*layer, {swap}, layer->start, layer->slots).empty());
        }
        // A synchronization would spin, on a core that is computing misses.
        while (!driver_.is_idle(uploader_.stream())) std::this_thread::sleep_for(std::chrono::microseconds(100));
    } catch (const std::exception&) {
        whole.assign(batch.size(), false);
    }
    for (size_t index = 0; index < batch.size(); ++index) {
        batch[index].first->table.end_swap(batch[index].second.to, whole[index]);
        report_.count(whole[index] ? kSwaps : kFailedSwaps);
    }
}

}  // namespace strata::gpu
