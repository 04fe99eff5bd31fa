// Questions about the nodes of a graph.
#pragma once

#include "ggml/tensors.h"

namespace strata::ggml {

// How many nodes of the whole graph, of which `graph` is a part, read `tensor`.
inline int use_count(const Graph& graph, const Tensor* tensor) {
    const HashSet& set = graph.visited_hash_set;
    size_t slot = (uintptr_t(tensor) >> 4) % set.size;
    for (size_t tried = 0; tried < set.size && (set.used[slot / 32] >> slot % 32 & 1); ++tried) {
        if (set.keys[slot] == tensor) return graph.use_counts[slot];
        slot = (slot + 1) % set.size;
    }
    return -1;
}

// A fused job never writes the results in between, so nothing but its own nodes may read them.
inline bool is_private(const Graph& graph, const Tensor* tensor, int uses = 1) {
    return !(tensor->flags & kFlagOutput) && use_count(graph, tensor) == uses;
}

// The index of the first node after `index` that computes something, or the number of nodes.
inline int next_computed(const Graph& graph, int index) {
    do ++index;
    while (index < graph.n_nodes && is_view(graph.nodes[index]));
    return index;
}

}  // namespace strata::ggml
