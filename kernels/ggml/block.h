// Finds a layer's routed experts in a graph, in any shape that llama.cpp's build_moe_ffn gives them.
//
// It follows the flow of data and reads none, so it serves for a GPU's graph too.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "cpu/experts.h"
#include "ggml/abi.h"

namespace strata::ggml {

// What a tensor's name says, if it is blk.N.ffn_ROLE_exps.weight.
struct ExpertName {
    int layer = -1;  // -1 for any other tensor
    cpu::Role role = cpu::kUp;
    bool merged = false;  // the gate's rows, and then the up product's
};

ExpertName expert_name(const Tensor* weights);

// Some rows of a routed product, each expert's times its scale, plus its bias.
struct Projection {
    const Tensor* product = nullptr;  // null if the block has none in this role
    const Tensor* scale = nullptr;
    const Tensor* bias = nullptr;
    int first_row = 0;
    int rows = 0;
};

struct Block {
    int layer;
    int first, down;  // the indices of the first product and the last
    int last;         // that of the node which has each route's result, before any norm and the router's weights
    bool alone;       // whether nothing else is computed from `first` to `last`
    Projection projections[cpu::kRoles];
    const Tensor* inputs;  // a row for each token, or for each of its slots
    const Tensor* ids;
    cpu::Activation activation;
};

// Whether a node is a product of routed weights that Strata can compute.
bool is_routed_product(const Tensor* node);

// The block whose first product is node `first`. Empty if its shape is unknown, or a part of it is not in `graph`.
std::optional<Block> match_block(const Graph& graph, int first);

// Where the CPU can read a tensor.
using HostData = std::function<void*(const Tensor*)>;

// For the kernels. `host_data` is asked for weights, scales and biases. The outputs are left for the caller to set.
cpu::ExpertBlock describe(const Block& block, const HostData& host_data);

// Some rows of one product, as a block with nothing else in it.
cpu::ExpertBlock describe(const Projection& projection, cpu::Role role);

// It goes through the disk tier, if that holds the layer.
std::unique_ptr<cpu::Job> make_expert_job(const cpu::ExpertBlock& block, int layer, int threads);

}  // namespace strata::ggml
