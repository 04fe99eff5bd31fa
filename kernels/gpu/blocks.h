// Finds the expert blocks in a graph by the flow of data alone, so that a block of any shape can be divided.
#pragma once

#include <functional>
#include <vector>

#include "gpu/layer.h"

namespace strata::gpu {

// The layer whose experts a node multiplies by, or null.
using FindLayer = std::function<Layer*(const Tensor* node)>;

struct Block {
    Layer* layer;
    int first, last;             // indices of the first product, and of the node that has each route's result
    std::vector<Tensor*> nodes;  // the products, and what depends on them up to that node
    std::vector<Tensor*> products;
    Tensor* ids;
    bool closed;  // whether nothing later reads any of the nodes but the last

    int used() const { return int(ids->ne[0]); }
    int tokens() const { return int(ids->ne[1]); }
    int routes() const { return used() * tokens(); }
    int id_stride() const { return int(ids->nb[1] / sizeof(int32_t)); }
    bool has(const Tensor* node) const { return std::find(nodes.begin(), nodes.end(), node) != nodes.end(); }

    // For each product, a copy of its weights' tensor that shows the first `count` matrices of `stacks` in their place.
    std::vector<Tensor> weights_in(const Stacks& stacks, int count, Buffer* buffer) const;
};

std::vector<Block> find_blocks(const Graph& graph, const FindLayer& layer_of);

// Before allocation: has a block's inputs computed ahead of it, and a shared expert right after it, where it runs
// while the CPU works.
void reorder(Graph& graph, const Block& block);

// Keeps a block from running if its results lead only to empty tensors. Returns whether they do.
bool skip_if_unread(Graph& graph, const Block& block);

// The first node after the block that reads its result, or `end`.
int first_reader(const Graph& graph, const Block& block, int end);

// Calls `visit` for every tensor of the whole graph, of which the scheduler has given this part, and for its sources.
void visit_whole(const Graph& part, const std::function<void(const Tensor*)>& visit);

// Where ggml keeps a tensor's use count, or would.
size_t hash_slot(const ggml::HashSet& set, const Tensor* tensor);

// The routes to each of a layer's experts. Throws std::runtime_error if an id names none.
std::vector<int> count_routes(const Block& block, const int32_t* ids);

// For as long as it lives, a block's products read other weights and ids.
class Redirection {
public:
    Redirection(const Block& block, std::vector<Tensor>& weights, Tensor& ids);
    Redirection(const Redirection&) = delete;
    ~Redirection();

private:
    std::vector<std::pair<Tensor**, Tensor*>> saved_;
};

}  // namespace strata::gpu
