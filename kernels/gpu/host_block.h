// A copy of an expert block for the CPU: the same nodes, with their inputs and result in pinned memory. It goes to the
// executor like any other graph, so the misses get Strata's kernels and the disk tier.
#pragma once

#include <map>

#include "ggml/executor.h"
#include "gpu/blocks.h"
#include "gpu/pinned_buffers.h"
#include "gpu/status.h"

namespace strata::gpu {

class HostBlock;

// What all of a GPU's host blocks share. They run one at a time.
class HostRunner {
public:
    HostRunner(const PinnedBuffers& pinned, const Settings& settings, Report& report);

    int32_t* ids() { return ids_.data(); }  // -1 for a route that is not the CPU's

    // `experts` and `routes` are how many of each it has. Throws std::bad_alloc.
    void compute(const HostBlock& block, const Layer& layer, int experts, int routes);

private:
    friend class HostBlock;

    void* constant(const Tensor* tensor);

    const PinnedBuffers& pinned_;
    const Settings& settings_;
    Report& report_;
    ggml::Executor executor_;
    std::shared_ptr<uint8_t[]> scratch_;
    size_t scratch_bytes_ = 0;
    std::vector<int32_t> ids_;
    std::map<const Tensor*, std::vector<uint8_t>> constants_;  // copies of biases and the like, which are on the GPU
};

class HostBlock {
public:
    // Whether the block can be copied as it is, with a row for each of its routes.
    static bool can_copy(const Graph& graph, const Block& block, const PinnedBuffers& pinned);

    // How many of its routes a packed copy can have. It is 0 for a shape that can't be packed.
    static int most_packed_routes(const Graph& graph, const Block& block, const PinnedBuffers& pinned);

    // A packed copy has only `packed_routes` of the routes, each as if it were a token that uses one expert.
    HostBlock(const Block& block, HostRunner& runner, std::optional<int> packed_routes = {});
    HostBlock(const HostBlock&) = delete;

    const Graph& graph() const { return graph_; }
    uint8_t* rows() const { return rows_; }

    struct Input {
        const Tensor* original;
        uint8_t* copy;
    };
    const std::vector<Input>& inputs() const { return inputs_; }

private:
    Tensor* add(const Tensor* original, void* data, bool is_leaf);
    void count_uses();

    Buffer* buffer_;
    uint8_t* rows_;  // the result, which the inputs follow
    std::shared_ptr<uint8_t[]> scratch_;
    std::vector<Input> inputs_;
    std::map<const Tensor*, Tensor> copies_;
    std::vector<Tensor*> nodes_, keys_;
    std::vector<uint32_t> used_;
    std::vector<int32_t> use_counts_;
    Graph graph_{};
};

}  // namespace strata::gpu
