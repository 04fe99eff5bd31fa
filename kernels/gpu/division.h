// Divides a block's misses between the bus, which uploads them for the GPU, and the CPU, which computes them in place.
//
// The two work at the same time, so the best division is the one whose slower side ends soonest. An upload costs the
// same however many tokens use the expert, while the CPU pays for each. So the bus takes the busiest.
#pragma once

#include <climits>
#include <cstddef>
#include <vector>

namespace strata::gpu {

enum class Whereabouts { Pinned, Unpinned, OnDisk };

// In seconds for each byte of an expert, but for the last. The order is part of the C interface.
struct Speeds {
    double pinned_upload = 1, unpinned_upload = 1;
    double cpu_read = 1;   // once for each expert
    double cpu_route = 0;  // and again for each route to it
    double gpu_token = 0;  // seconds for one token between two expert blocks, while the bus has nothing else to do

    // What is read from disk goes to pinned memory.
    double upload(Whereabouts where) const { return where == Whereabouts::Unpinned ? unpinned_upload : pinned_upload; }
};

struct Miss {
    int expert;
    int routes;
    Whereabouts where;
    bool stays_on_cpu = false;
};

struct Division {
    std::vector<int> uploaded, computed;
};

constexpr int kLongestShortBatch = 32;  // tokens

// A longer batch is staged, since it would leave too few of a layer's slots unused for the bus's share of its misses.
int longest_short_batch(const Speeds& speeds, int slots, int used);

// For a short batch, whose kernel can read only pinned memory, and only into `most_fetches` slots. Of misses with as
// many routes, the earlier are uploaded first.
Division divide_short(std::vector<Miss> misses, const Speeds& speeds, int most_fetches);

// In a staged batch the GPU multiplies only once its uploads have ended, and reads each of them again from VRAM. That
// is assumed to be twenty times as fast as the bus, as a 12 GB card's 500 GB/s is against PCIe 4.
constexpr double kStagedUploadCost = 1.05;

// For a staged batch. What is on disk is uploaded, so that a prompt pushes nothing out of RAM.
Division divide_staged(const std::vector<Miss>& misses, const Speeds& speeds, int most_cpu_routes);

// How many of the likeliest misses to upload before a block's routes are known: as many as cost no time, since the
// GPU is busy, and as the batch is likely to use.
size_t count_guesses(const std::vector<Whereabouts>& likeliest, const Speeds& speeds, size_t expert_bytes, int tokens,
                     int used);

}  // namespace strata::gpu
