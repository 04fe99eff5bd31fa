#include "gpu/speed_meter.h"

#include <algorithm>

namespace strata::gpu {
namespace {

double seconds(uint64_t nanoseconds) { return double(nanoseconds) * 1e-9; }

// The lower quartile. Whatever disturbs a sample, such as a kernel's first launch or a read from disk, only slows it.
double undisturbed(std::vector<double> samples) {
    std::sort(samples.begin(), samples.end());
    return samples.empty() ? 0 : samples[samples.size() / 4];
}

}  // namespace

void SpeedMeter::note_upload(Whereabouts where, uint64_t time, size_t bytes) {
    (where == Whereabouts::Pinned ? pinned_ : unpinned_).push_back(seconds(time) / double(bytes));
}

void SpeedMeter::note_cpu(uint64_t time, size_t expert_bytes, int experts, int routes) {
    const double seconds_per_byte = seconds(time) / double(expert_bytes * experts);
    if (routes == experts) return lone_routes_.push_back(seconds_per_byte);
    busy_blocks_.push_back({seconds_per_byte, double(routes) / experts});
}

void SpeedMeter::note_gpu(uint64_t time, int tokens) { gpu_.push_back(seconds(time) / tokens); }

// An expert with one route costs a read and a route. What a busier one costs beyond that is its other routes'.
Speeds SpeedMeter::speeds() const {
    const double lone = undisturbed(lone_routes_);
    std::vector<double> routes;
    for (const BusyBlock& block : busy_blocks_) {
        routes.push_back((block.seconds_per_byte - lone) / (block.routes_per_expert - 1));
    }
    const double route = std::clamp(undisturbed(routes), 0.0, lone);
    return {undisturbed(pinned_), undisturbed(unpinned_), lone - route, route, undisturbed(gpu_)};
}

}  // namespace strata::gpu
