// A copy of an expert block for the CPU: the same nodes, with their inputs and result in pinned memory. It goes to the
// executor like any other graph, so the misses get Strata's kernels and the disk tier.
#pragma once

#include <map>

#include "gpu/blocks.h"

namespace strata::gpu {

// The memory that all of a GPU's host blocks share. They run one at a time.
class HostMemory {
public:
    explicit HostMemory(Device* device) : pinned_(device), ids_(kMostRoutes) {}

    int32_t* ids() { return ids_.data(); }  // -1 for a route that is not the CPU's

private:
    friend class HostBlock;

    void* constant(const Tensor* tensor);

    GrowingMemory pinned_;
    std::shared_ptr<uint8_t[]> scratch_;
    size_t scratch_bytes_ = 0;
    std::vector<int32_t> ids_;
    std::map<const Tensor*, std::vector<uint8_t>> constants_;  // copies of biases and the like, which are on the GPU
};

class HostBlock {
public:
    // Whether the block's routes can be divided between the GPU and the CPU.
    static bool can_copy(const Graph& graph, const Block& block);

    HostBlock(const Block& block, HostMemory& memory);
    HostBlock(const HostBlock&) = delete;

    const Graph& graph() const { return graph_; }
    const std::vector<Post::Input>& inputs() const { return inputs_; }
    const uint8_t* rows() const { return pinned_->data(); }

private:
    Tensor* add(const Tensor* original, void* data, bool is_leaf);
    void count_uses();

    std::shared_ptr<Memory> pinned_;  // the result, and then the inputs
    std::shared_ptr<uint8_t[]> scratch_;
    std::vector<Post::Input> inputs_;
    std::map<const Tensor*, Tensor> copies_;
    std::vector<Tensor*> nodes_, keys_;
    std::vector<uint32_t> used_;
    std::vector<int32_t> use_counts_;
    Graph graph_{};
};

}  // namespace strata::gpu
