// Where on the host an expert can be uploaded from: its layer's own tensors, the disk tier's slots in RAM, or the file.
#pragma once

#include "gpu/division.h"
#include "gpu/driver.h"
#include "gpu/layer.h"
#include "tiers/disk_tier.h"

namespace strata::gpu {

// One expert on its way to the GPU. Its bytes stay where they are for as long as this lives.
struct Transfer {
    // A matrix, or half of one that the disk tier keeps in two.
    struct Part {
        size_t stack;
        size_t offset, bytes;   // within the matrix
        const uint8_t* memory;  // null if it must be read from the file
        const uint8_t* on_bus;  // where a kernel finds it; null unless it is pinned
    };

    Move move;
    std::vector<Part> parts;  // at most kMostStacks
    std::shared_ptr<void> loan;

    uint8_t* target_of(const Part& part, const Stacks& stacks) const {
        return stacks.matrix(part.stack, move.to) + part.offset;
    }
};

// Shared by all GPUs. It is for the thread that runs batches, while the CPU is computing no block.
class HostExperts {
public:
    // Pins the start of the disk tier's memory: up to `most_bytes`, or what the system allows. Returns how many of
    // those bytes it refused.
    size_t pin_tier(Driver& driver, size_t most_bytes);

    // No upload may be under way, and the driver must still exist.
    void unpin_tier();

    // Whether some of the layer's experts may be on disk.
    static bool is_tiered(const Layer& layer) { return tier_of(layer); }

    bool has_any_pinned(const Layer& layer) const { return is_tiered(layer) ? !pins_.empty() : layer.is_pinned(); }

    // Whether transfers may be kept while the CPU computes a block, if both together are of so many experts.
    static bool can_hold_during(const Layer& layer, int experts);

    Whereabouts whereabouts(const Layer& layer, int expert) const;
    std::vector<Transfer> transfers(const Layer& layer, const std::vector<Move>& moves) const;

private:
    struct Pin {
        Span span;
        const uint8_t* on_bus;
    };

    static tiers::DiskTier* tier_of(const Layer& layer);
    const uint8_t* on_bus(const uint8_t* memory) const;
    Transfer transfer(const Layer& layer, Move move) const;

    Driver* driver_ = nullptr;
    std::vector<Pin> pins_;
};

}  // namespace strata::gpu
