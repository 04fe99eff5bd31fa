// Runs Strata's own kernels from their real source, checks what they reach, and can make them faulty.
#include <cstdlib>
#include <utility>

#include "gpu/kernels.h"
#include "stub.h"

using namespace stub;
using namespace strata::gpu;

namespace {

constexpr int kTokensPerRareFault = 20;

std::atomic<int> waits_until_impatient{0};
thread_local int experts_used = 1;  // by each token of the block that a stream is at

// Returns the counter that its bytes belong to.
Counter check(Copy copy) {
    const Place from = copy.from ? place_of(copy.from, copy.bytes) : Place::Device, to = place_of(copy.to, copy.bytes);
    if (from == Place::Pageable || to == Place::Pageable) {
        die("one of Strata's kernels can't reach %zu bytes at %p or %p", copy.bytes, copy.from, copy.to);
    }
    if (to == Place::Pinned) return Counter::kernel_bytes_down;
    return from == Place::Pinned ? Counter::kernel_bytes_up : Counter::kernel_bytes_within;
}

template <class Job>
void run(const Job& job) {
    constexpr bool kSharesCopies = std::is_same_v<Job, Fetch> || std::is_same_v<Job, Gather>;
    for (int block = 0; block < job.blocks(); ++block) {
        const Copy task = job.enter(block);
        if (!task.bytes) continue;
        if (!kSharesCopies || block % kBlocksPerCopy == 0) count(check(task), task.bytes);
        if (std::is_same_v<Job, Collect> && has_fault("rows")) continue;
        // With no arithmetic, experts are only counted, so that the card's memory stays untouched. The last copy is
        // ids.
        const bool moves_experts = kSharesCopies && block / kBlocksPerCopy != (job.blocks() - 1) / kBlocksPerCopy;
        if (computes() || !moves_experts) job.work(task, block, {0, 1});
        if constexpr (std::is_same_v<Job, Post>) {
            for (const Copy& input : job.inputs) {
                if (input.bytes) count(check(input), input.bytes);
            }
            job.leave();
        }
    }
}

// The token keeps its turn through all of a step's blocks, which the kernel's number counts from 1.
void spoil_rarely(const Collect& collect, int used) {
    static int tokens_before = 0, tokens_now = 0;
    if (collect.exchange.number == 1) tokens_before += std::exchange(tokens_now, collect.routes / used);
    for (int route = 0; route < collect.routes; ++route) {
        if ((tokens_before + route / used + 1) % kTokensPerRareFault) continue;
        float* row = reinterpret_cast<float*>(collect.results + route * collect.row_bytes);
        for (size_t index = 0; index < collect.row_bytes / sizeof(float); ++index) row[index] = float(index % 7) - 3;
    }
}

template <class Job>
void run_with_faults(Job job) {
    if constexpr (std::is_same_v<Job, Fetch> || std::is_same_v<Job, Collect>) {
        static const uint64_t more_seconds = setting("STUB_CUDA_MORE_PATIENCE", 0);
        job.exchange.patience += more_seconds * 1'000'000'000;
        if (waits_until_impatient > 0 && --waits_until_impatient == 0) {
            job.exchange.patience = 0;
            job.exchange.number = UINT32_MAX;
        }
    }
    run(job);
    if constexpr (std::is_same_v<Job, Fetch>) experts_used = job.used;
    if constexpr (std::is_same_v<Job, Collect>) {
        if (has_fault("crash")) die("an illegal memory access was encountered");
        while (has_fault("hang")) std::this_thread::sleep_for(std::chrono::seconds(1));
        if (has_fault("rare")) spoil_rarely(job, experts_used);
    }
}

template <class Job>
std::function<void()> bind(void** arguments) {
    count(Counter::strata_launches);
    return [job = *static_cast<const Job*>(arguments[0])] { run_with_faults(job); };
}

}  // namespace

Binder stub::binder_for(const std::string& kernel_name) {
    const std::pair<std::string, Binder> binders[] = {{"strata_post", bind<Post>},
                                                      {"strata_fetch", bind<Fetch>},
                                                      {"strata_collect", bind<Collect>},
                                                      {"strata_gather", bind<Gather>},
                                                      {"strata_pack", bind<Pack>}};
    for (const auto& [name, binder] : binders) {
        if (name == kernel_name) return binder;
    }
    return nullptr;
}

// The kernel that counts this down to zero doesn't wait for the host.
extern "C" void stub_cuda_lose_patience(int waits) { waits_until_impatient = waits; }
