// Strata's GPU kernels. They only move bytes and signal: all arithmetic is ggml's, and all decisions are the host's.
//
// The same source runs under CUDA and in the tests. For each of a kernel's `blocks()`, one thread calls `enter`, and
// unless that returns a copy of no bytes, every thread then calls `work`. One thread calls Post's `leave` last.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has no standard headers
using uint8_t = unsigned char;
using int32_t = int;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using uintptr_t = size_t;
#else
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <thread>
#endif

#ifdef __CUDACC__
#define STRATA_DEVICE __device__
#else
#include "cpu/waiting.h"
#define STRATA_DEVICE
#endif

namespace strata::gpu {

constexpr int kMostStacks = 3;  // gate, up and down
constexpr int kMostInputs = 6;
constexpr int kMostRoutes = 16384;  // of a short batch, and of the CPU in a staged one
constexpr int kMostFetches = 32;
constexpr int kBlocksPerCopy = 3;
constexpr int kThreadsPerBlock = 512;
constexpr size_t kPadding = 1024;  // ggml's kernels read up to 512 values past a stack, and they must be finite

struct Copy {
    const uint8_t* from;
    uint8_t* to;
    size_t bytes;
};

// In pinned memory. The three numbers count a step's expert blocks from 1, and the host clears them between steps.
struct Mailbox {
    alignas(64) uint32_t posted;                           // by the GPU: the ids and inputs are here
    uint32_t late;                                         // by the GPU: it gave up waiting
    alignas(64) uint32_t ordered;                          // by the host: `fetches` and `slots` are here
    alignas(64) uint32_t answered;                         // by the host: the CPU's rows are here
    alignas(64) Copy fetches[kMostFetches * kMostStacks];  // the unused ones have no bytes
    alignas(64) int32_t slots[kMostRoutes];                // for a route of the CPU's, the complement of a stand-in
    alignas(64) int32_t ids[kMostRoutes];
};

// In the GPU's memory.
struct Routes {
    int32_t slots[kMostRoutes];  // the ids that ggml's products are given
    uint8_t on_cpu[kMostRoutes];
    uint32_t late;  // from then on, no kernel waits or posts
};

struct alignas(16) Chunk {
    uint32_t words[4];
};

// What the other side of the bus writes must be read past every cache.
#ifdef __CUDACC__

__device__ inline bool shows(const uint32_t* flag, uint32_t value) {
    if (*static_cast<const volatile uint32_t*>(flag) != value) return false;
    __threadfence_system();
    return true;
}
__device__ inline void release(uint32_t* flag, uint32_t value) {
    __threadfence_system();
    *static_cast<volatile uint32_t*>(flag) = value;
}
template <class Item>
__device__ Item fresh(const Item* place) {
    return *static_cast<const volatile Item*>(place);
}
__device__ inline Chunk fresh(const Chunk* place) {
    const uint4 value = __ldcv(reinterpret_cast<const uint4*>(place));
    return {{value.x, value.y, value.z, value.w}};
}
__device__ inline uint64_t nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
__device__ inline void rest(uint64_t) {}

#else

inline bool shows(const uint32_t* flag, uint32_t value) {
    return reinterpret_cast<const std::atomic<uint32_t>*>(flag)->load(std::memory_order_acquire) == value;
}
inline void release(uint32_t* flag, uint32_t value) {
    reinterpret_cast<std::atomic<uint32_t>*>(flag)->store(value, std::memory_order_release);
}
template <class Item>
Item fresh(const Item* place) {
    Item value;
    std::memcpy(&value, place, sizeof value);
    return value;
}
inline uint64_t nanoseconds() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
// A layer's dense work takes a fraction of a millisecond, and a longer wait isn't worth a core. But on Windows a nap
// can last half a millisecond, for which the GPU may stand still, so only a wait of many times that may take one.
#ifdef _WIN32
constexpr uint64_t kLongestSpin = 16'000'000;  // nanoseconds
#else
constexpr uint64_t kLongestSpin = 1'000'000;
#endif
inline void rest(uint64_t waited_nanoseconds) {
    if (waited_nanoseconds > kLongestSpin) return cpu::nap(std::chrono::microseconds(50));
    if (waited_nanoseconds > 20'000) std::this_thread::yield();
}

#endif

// One of the threads that share a piece of work.
struct Lane {
    int index, count;
};

STRATA_DEVICE inline void copy(const uint8_t* from, uint8_t* to, size_t bytes, Lane lane) {
    const size_t chunks = (uintptr_t(from) | uintptr_t(to)) % sizeof(Chunk) ? 0 : bytes / sizeof(Chunk);
    const Chunk* source = reinterpret_cast<const Chunk*>(from);
    Chunk* target = reinterpret_cast<Chunk*>(to);
    const size_t step = lane.count;
    size_t next = lane.index;
    for (; next + 3 * step < chunks; next += 4 * step) {  // four reads at once, since each takes a round trip
        const Chunk held[] = {fresh(source + next), fresh(source + next + step), fresh(source + next + 2 * step),
                              fresh(source + next + 3 * step)};
        for (int part = 0; part < 4; ++part) target[next + part * step] = held[part];
    }
    for (; next < chunks; next += step) target[next] = fresh(source + next);
    for (next = chunks * sizeof(Chunk) + lane.index; next < bytes; next += step) to[next] = fresh(from + next);
}

// A copy that the host has listed in pinned memory. It is shared by kBlocksPerCopy consecutive blocks.
STRATA_DEVICE inline Copy listed(const Copy* list, int block) {
    const Copy* entry = list + block / kBlocksPerCopy;
    return {fresh(&entry->from), fresh(&entry->to), fresh(&entry->bytes)};
}

// One block's share of a listed copy. One with no source writes zeros.
STRATA_DEVICE inline void copy_share(Copy whole, int block, Lane lane) {
    const Lane wide{block % kBlocksPerCopy * lane.count + lane.index, kBlocksPerCopy * lane.count};
    if (whole.from) return copy(whole.from, whole.to, whole.bytes, wide);
    for (size_t index = wide.index; index < whole.bytes; index += wide.count) whole.to[index] = 0;
}

// The GPU's end of one expert block's exchange with the host.
struct Exchange {
    Mailbox* mailbox;
    Routes* routes;
    uint32_t number;
    uint64_t patience;  // nanoseconds

    STRATA_DEVICE bool await(const uint32_t* flag) const {
        if (fresh(&routes->late)) return false;
        for (const uint64_t start = nanoseconds();;) {
            // The clock first: a kernel that another program has kept off the GPU must look again before it gives up.
            const uint64_t waited = nanoseconds() - start;
            if (shows(flag, number)) return true;
            if (waited >= patience) {
                routes->late = 1;
                release(&mailbox->late, 1);
                return false;
            }
            rest(waited);
        }
    }
};

// Sends a block's ids and inputs to the host. With no mailbox, it only records the ids.
struct Post {
    Exchange exchange;
    const int32_t* ids;
    int32_t* packed_ids;
    int id_stride, used, tokens;
    Copy inputs[kMostInputs];

    int blocks() const { return 1; }
    STRATA_DEVICE Copy enter(int) const {
        if (exchange.mailbox && fresh(&exchange.routes->late)) return {};
        return {reinterpret_cast<const uint8_t*>(ids), reinterpret_cast<uint8_t*>(packed_ids),
                sizeof(int32_t) * used * tokens};
    }
    STRATA_DEVICE void work(Copy, int, Lane lane) const {
        for (int route = lane.index; route < used * tokens; route += lane.count) {
            packed_ids[route] = ids[size_t(route / used) * id_stride + route % used];
        }
        for (const Copy& input : inputs) copy(input.from, input.to, input.bytes, lane);
    }
    STRATA_DEVICE void leave() const {
        if (exchange.mailbox) release(&exchange.mailbox->posted, exchange.number);
    }
};

// Waits for the host's orders. Reads the experts that they name into slots, and (in the last block) each route's slot.
struct Fetch {
    Exchange exchange;
    int most_fetches, used, tokens;

    int blocks() const { return most_fetches * kMostStacks * kBlocksPerCopy + 1; }
    STRATA_DEVICE bool is_last(int block) const { return block == most_fetches * kMostStacks * kBlocksPerCopy; }
    STRATA_DEVICE Copy enter(int block) const {
        const bool in_time = exchange.await(&exchange.mailbox->ordered);
        if (!is_last(block)) return in_time ? listed(exchange.mailbox->fetches, block) : Copy{};
        return {in_time ? reinterpret_cast<const uint8_t*>(exchange.mailbox->slots) : nullptr,
                reinterpret_cast<uint8_t*>(exchange.routes->slots), sizeof(int32_t) * used * tokens};
    }
    STRATA_DEVICE void work(Copy task, int block, Lane lane) const {
        if (!is_last(block)) return copy_share(task, block, lane);
        for (int route = lane.index; route < used * tokens; route += lane.count) {
            // With no orders the step fails, but its products still run, and need slots that exist.
            const int32_t slot = task.from ? fresh(exchange.mailbox->slots + route) : route % used;
            exchange.routes->slots[route] = slot < 0 ? ~slot : slot;
            exchange.routes->on_cpu[route] = slot < 0;
        }
    }
};

// A block for each route. If it is the CPU's, waits for its row and puts that in place of the stand-in's.
struct Collect {
    Exchange exchange;
    const uint8_t* rows;
    uint8_t* results;
    size_t row_bytes;
    int routes;

    int blocks() const { return routes; }
    STRATA_DEVICE Copy enter(int route) const {
        if (!exchange.routes->on_cpu[route] || !exchange.await(&exchange.mailbox->answered)) return {};
        return {rows + route * row_bytes, results + route * row_bytes, row_bytes};
    }
    STRATA_DEVICE void work(Copy row, int, Lane lane) const { copy(row.from, row.to, row.bytes, lane); }
};

// Does a list of copies to the GPU's memory, none of which may read what another writes.
struct Gather {
    const Copy* copies;  // pinned
    int count;

    int blocks() const { return count * kBlocksPerCopy; }
    STRATA_DEVICE Copy enter(int block) const { return listed(copies, block); }
    STRATA_DEVICE void work(Copy task, int block, Lane lane) const { copy_share(task, block, lane); }
};

// Packs some routes' rows of a tensor into pinned memory, or unpacks them from there. It has a block for each.
struct Pack {
    const int32_t* routes;  // pinned
    int count, used;
    uint8_t* tensor;
    size_t token_stride, route_stride;  // the second is 0 if a token's routes share one row
    uint8_t* packed;
    size_t row_bytes;
    bool unpacks;

    int blocks() const { return count; }
    STRATA_DEVICE Copy enter(int block) const {
        const int route = fresh(routes + block);
        uint8_t* in_tensor = tensor + route / used * token_stride + route % used * route_stride;
        uint8_t* in_pack = packed + block * row_bytes;
        return unpacks ? Copy{in_pack, in_tensor, row_bytes} : Copy{in_tensor, in_pack, row_bytes};
    }
    STRATA_DEVICE void work(Copy row, int, Lane lane) const { copy(row.from, row.to, row.bytes, lane); }
};

// The host's compiler and the GPU's each lay these out, and must agree.
static_assert(sizeof(void*) != 8 || (sizeof(Post) == 208 && sizeof(Fetch) == 48 && sizeof(Collect) == 64 &&
                                     sizeof(Gather) == 16 && sizeof(Pack) == 64 && sizeof(Mailbox) == 133568));

}  // namespace strata::gpu
