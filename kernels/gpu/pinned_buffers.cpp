#include "gpu/pinned_buffers.h"

#include <utility>

#include "tiers/catalog.h"

namespace strata::gpu {

using tiers::kPage, tiers::round_up;

PinnedBuffers::PinnedBuffers(Device* device, const Sizes& sizes)
    : sizes(sizes), memory_(Memory::pinned(device, lay_out(0) + kPage)) {
    lay_out(round_up(uintptr_t(memory_.data()), kPage));
    new (mailbox) Mailbox{};
}

uintptr_t PinnedBuffers::lay_out(uintptr_t next) {
    const auto take = [&next](auto*& pointer, size_t count) {
        const size_t bytes = round_up(count * sizeof *pointer, kPage);
        pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(std::exchange(next, next + bytes));
        return bytes;
    };
    bounce.size = take(bounce.start, sizes.bounce_bytes);
    rows.size = take(rows.start, sizes.cpu_routes * sizes.route_bytes + (1 + kMostInputs) * aligned(1));
    take(mailbox, 1);
    take(ids, sizes.batch_routes);
    take(places, sizes.batch_routes);
    take(cpu_routes, kMostRoutes);
    take(gathers, (sizes.experts + 1) * kMostStacks + 1);  // with each stack's padding, and the places
    take(adoptions, sizes.experts * kMostStacks);
    return next;
}

}  // namespace strata::gpu
