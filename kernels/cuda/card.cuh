// One GPU's share of the expert cache: its slots, the thread that refills them, and the stream that computes on them.
#pragma once

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "cuda/experts_kernel.cuh"
#include "cuda/resources.cuh"
#include "tiers/catalog.h"
#include "tiers/counters.h"
#include "tiers/slot_table.h"
#include "tiers/tiered_job.h"

namespace strata::cuda {

constexpr int kMostRoutes = 512;  // in one launch; any more are left to the CPU

struct SlotLayout {
    Matrix matrices[cpu::kRoles];
    size_t bytes = 0;

    explicit SlotLayout(const tiers::LayerFiles& files) {
        for (int role = 0; role < cpu::kRoles; ++role) {
            const tiers::Stack& stack = files.stacks[role];
            matrices[role] = {stack.type, stack.rows, stack.columns, stack.row_bytes, bytes};
            bytes += tiers::round_up(stack.bytes(), 256);
        }
    }
};

struct CachedLayer {
    const tiers::LayerFiles& files;
    SlotLayout layout;
    tiers::SlotTable table;
    Memory slots;

    uint8_t* slot(int number) const { return slots.get() + number * layout.bytes; }
};

inline void read_expert(const tiers::Files& files, const CachedLayer& layer, int expert, uint8_t* slot) {
    for (int role = 0; role < cpu::kRoles; ++role) {
        const tiers::Stack& stack = layer.files.stacks[role];
        files.of(stack).read(slot + layer.layout.matrices[role].offset, stack.start(expert), stack.bytes(),
                             stack.bytes());
    }
}

// Copies experts from the files into slots, in the background.
class Copier {
public:
    Copier(int device, const tiers::Files& files, size_t slot_bytes)
        : device_(device), files_(files), staging_(pinned_memory(slot_bytes)) {}

    ~Copier() {
        update([this] { closing_ = true; });
        thread_.join();
    }

    void add(CachedLayer& layer, const std::vector<tiers::Swap>& swaps) {
        if (swaps.empty()) return;
        update([&] {
            for (const tiers::Swap& swap : swaps) queue_.emplace_back(&layer, swap);
        });
    }

    void wait() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [this] { return queue_.empty(); });
    }

    std::string error() {
        const std::lock_guard lock(mutex_);
        return error_;
    }

private:
    template <class Change>
    void update(Change change) {
        const std::lock_guard lock(mutex_);
        change();
        changed_.notify_all();
    }

    void copy(CachedLayer& layer, tiers::Swap swap) {
        check(cudaSetDevice(device_), "select the GPU");
        read_expert(files_, layer, swap.expert, staging_.get());
        stream_.upload(layer.slot(swap.slot), staging_.get(), layer.layout.bytes);
        stream_.wait();
        layer.table.arrive(swap.slot);
    }

    void serve() {
        std::unique_lock lock(mutex_);
        while (changed_.wait(lock, [this] { return closing_ || !queue_.empty(); }), !closing_) {
            const auto [layer, swap] = queue_.front();
            lock.unlock();
            std::string failure;
            try {
                copy(*layer, swap);
            } catch (const std::runtime_error& error) {
                failure = error.what();
            }
            lock.lock();
            if (error_.empty()) error_ = failure;
            queue_.pop_front();
            changed_.notify_all();
        }
    }

    int device_;
    const tiers::Files& files_;
    Memory staging_;
    Stream stream_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<std::pair<CachedLayer*, tiers::Swap>> queue_;
    std::string error_;
    bool closing_ = false;
    std::thread thread_{[this] { serve(); }};
};

// Computes routes. Everything that a launch needs goes up in one copy, and its results come straight back.
class Launcher {
public:
    Launcher(int columns, int width, int outputs)
        : staged_(pinned_memory(request_bytes(tiers::kMostDividedTokens, columns))),
          request_(device_memory(request_bytes(tiers::kMostDividedTokens, columns))),
          hidden_(device_memory(kMostRoutes * width * sizeof(float))),
          outputs_(pinned_memory(kMostRoutes * outputs * sizeof(float))),
          books_(device_memory(sizeof(Codebooks))) {
        const auto books = std::make_unique<Codebooks>();
        cpu::read_codebooks(*books);
        stream_.upload(books_.get(), books.get(), sizeof(Codebooks));
        stream_.wait();
    }

    void start(const CachedLayer& layer, const cpu::ExpertBlock& block, const std::vector<Route>& routes) {
        const Matrix* matrices = layer.layout.matrices;
        const size_t input_bytes = matrices[cpu::kGate].columns * sizeof(float);
        std::memset(staged_.get(), 0, kRoutesOffset);
        std::memcpy(staged_.get() + kRoutesOffset, routes.data(), routes.size() * sizeof(Route));
        for (int token = 0; token < block.tokens; ++token) {
            std::memcpy(staged_.get() + kInputsOffset + token * input_bytes, block.inputs.at(token), input_bytes);
        }
        stream_.upload(request_.get(), staged_.get(), kInputsOffset + block.tokens * input_bytes);
        Launch work{};
        work.gate = matrices[cpu::kGate];
        work.up = matrices[cpu::kUp];
        work.down = matrices[cpu::kDown];
        work.gating = block.gating;
        work.books = reinterpret_cast<const Codebooks*>(books_.get());
        work.routes = reinterpret_cast<Route*>(request_.get() + kRoutesOffset);
        work.route_count = int(routes.size());
        work.next_ticket = reinterpret_cast<int*>(request_.get());
        work.inputs = reinterpret_cast<const float*>(request_.get() + kInputsOffset);
        work.hidden = reinterpret_cast<float*>(hidden_.get());
        work.outputs = reinterpret_cast<float*>(outputs_.get());
        start_experts(work, stream_);
        check(cudaGetLastError(), "start the kernel");
    }

    // The results, by route.
    const float* finish() const {
        stream_.wait();
        return reinterpret_cast<const float*>(outputs_.get());
    }

private:
    static constexpr size_t kRoutesOffset = 256, kInputsOffset = kRoutesOffset + kMostRoutes * sizeof(Route);
    static size_t request_bytes(int tokens, int columns) { return kInputsOffset + tokens * columns * sizeof(float); }

    Memory staged_, request_, hidden_, outputs_, books_;
    Stream stream_;
};

}  // namespace strata::cuda
