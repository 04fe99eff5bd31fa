// All the pinned memory that one GPU's engine needs for itself. It is taken in one piece, at its full size, before any
// expert is pinned: a system may pin only so much, and experts work without it.
#pragma once

#include "gpu/kernels.h"
#include "gpu/resources.h"

namespace strata::gpu {

class PinnedBuffers {
public:
    struct Sizes {
        int experts;         // the most in a layer
        int batch_routes;    // the most in a block
        int cpu_routes;      // the most of those that the CPU may be given
        size_t route_bytes;  // of one route's inputs and result together
        size_t bounce_bytes;
    };

    // Throws ggml::PinningRefused.
    PinnedBuffers(Device* device, const Sizes& sizes);

    Buffer* buffer() const { return memory_.buffer(); }

    Sizes sizes;
    Span bounce;  // for uploads of what isn't pinned
    Span rows;    // the CPU's results and inputs
    Mailbox* mailbox;

    // For a staged block.
    int32_t *ids, *places;      // by route: its expert, and where that is in the stage
    int32_t* cpu_routes;        // those that the CPU computes
    Copy *gathers, *adoptions;  // into the stage, and from it into slots

private:
    // Sets the pointers above, and returns where the last of them ends.
    uintptr_t lay_out(uintptr_t start);

    Memory memory_;
};

}  // namespace strata::gpu
