#include "gpu/division.h"

#include <algorithm>
#include <cmath>

namespace strata::gpu {
namespace {

constexpr int kRoutesPerGuess = 16;

// Misses that cost the same to upload, busiest first.
struct Kind {
    std::vector<Miss> misses;
    std::vector<int> routes_from;  // by index: the routes to that miss and to all after it

    void sort() {
        std::stable_sort(misses.begin(), misses.end(), [](Miss one, Miss other) { return one.routes > other.routes; });
        routes_from.assign(misses.size() + 1, 0);
        for (size_t index = misses.size(); index--;) routes_from[index] = routes_from[index + 1] + misses[index].routes;
    }

    void split(size_t uploads, Division& division) const {
        for (size_t index = 0; index < misses.size(); ++index) {
            (index < uploads ? division.uploaded : division.computed).push_back(misses[index].expert);
        }
    }
};

// Tries every count of uploads of each kind. Of equals, it takes the one that uploads least.
Division divide(const std::vector<Miss>& misses, const Speeds& speeds, int most_pinned, int most_cpu_routes) {
    Division division;
    Kind pinned, unpinned;
    int fixed_routes = 0;
    for (const Miss& miss : misses) {
        if (miss.stays_on_cpu) {
            division.computed.push_back(miss.expert);
            fixed_routes += miss.routes;
        } else if (miss.where == Whereabouts::OnDisk) {
            division.uploaded.push_back(miss.expert);
        } else {
            (miss.where == Whereabouts::Pinned ? pinned : unpinned).misses.push_back(miss);
        }
    }
    pinned.sort();
    unpinned.sort();
    const size_t from_disk = division.uploaded.size();
    const size_t pinned_limit = std::min<size_t>(pinned.misses.size(), most_pinned);
    size_t best_pinned = pinned_limit, best_unpinned = unpinned.misses.size();
    double soonest = INFINITY;
    for (size_t slow = 0; slow <= unpinned.misses.size(); ++slow) {
        for (size_t fast = 0; fast <= pinned_limit; ++fast) {
            const int routes = fixed_routes + pinned.routes_from[fast] + unpinned.routes_from[slow];
            const double bus = double(from_disk + fast) * speeds.pinned_upload + double(slow) * speeds.unpinned_upload;
            const double cpu =
                double(misses.size() - from_disk - fast - slow) * speeds.cpu_read + routes * speeds.cpu_route;
            if (routes > most_cpu_routes || std::max(bus, cpu) >= soonest) continue;
            soonest = std::max(bus, cpu);
            best_pinned = fast, best_unpinned = slow;
        }
    }
    pinned.split(best_pinned, division);
    unpinned.split(best_unpinned, division);
    return division;
}

}  // namespace

// The limit on routes is fitted to routes as local as Qwen3.8-Flash-Next's. A few draft windows are never staged,
// since replaying their step saves more than a better division would.
int longest_short_batch(const Speeds& speeds, int slots, int used) {
    constexpr double kNeverStaged = 12, kBusRoutesPerSlot = 1.3;
    const double cpu = speeds.cpu_read + speeds.cpu_route;
    if (cpu <= 0) return kLongestShortBatch;
    const double bus_share = cpu / (cpu + speeds.pinned_upload);
    return int(std::clamp(kBusRoutesPerSlot * slots / (used * bus_share), kNeverStaged, double(kLongestShortBatch)));
}

Division divide_short(std::vector<Miss> misses, const Speeds& speeds, int most_fetches) {
    for (Miss& miss : misses) miss.stays_on_cpu |= miss.where != Whereabouts::Pinned;
    return divide(misses, speeds, most_fetches, INT_MAX);
}

Division divide_staged(const std::vector<Miss>& misses, const Speeds& speeds, int most_cpu_routes) {
    Speeds with_products = speeds;
    with_products.pinned_upload *= kStagedUploadCost;
    with_products.unpinned_upload *= kStagedUploadCost;
    return divide(misses, with_products, INT_MAX, most_cpu_routes);
}

size_t count_guesses(const std::vector<Whereabouts>& likeliest, const Speeds& speeds, size_t expert_bytes, int tokens,
                     int used) {
    const size_t most = std::min<size_t>(likeliest.size(), tokens * used / kRoutesPerGuess);
    double seconds_left = speeds.gpu_token * tokens;
    for (size_t count = 0; count < most; ++count) {
        seconds_left -= speeds.upload(likeliest[count]) * double(expert_bytes);
        if (seconds_left < 0) return count;
    }
    return most;
}

}  // namespace strata::gpu
