// Works out the speeds of the bus, the CPU and the GPU from the times of real blocks. Times are in nanoseconds.
#pragma once

#include <cstdint>

#include "gpu/division.h"

namespace strata::gpu {

class SpeedMeter {
public:
    void note_upload(Whereabouts where, uint64_t time, size_t bytes);
    void note_cpu(uint64_t time, size_t expert_bytes, int experts, int routes);
    void note_gpu(uint64_t time, int tokens);

    // A figure that nothing was noted for is 0.
    Speeds speeds() const;

private:
    struct BusyBlock {
        double seconds_per_byte;  // of each expert
        double routes_per_expert;
    };

    std::vector<double> pinned_, unpinned_, lone_routes_, gpu_;
    std::vector<BusyBlock> busy_blocks_;
};

}  // namespace strata::gpu
