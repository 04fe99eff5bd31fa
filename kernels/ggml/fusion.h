// Finds the runs of graph nodes that one of Strata's jobs computes.
#pragma once

#include <memory>

#include "cpu/job.h"
#include "ggml/abi.h"

namespace strata::ggml {

struct Fusion {
    std::unique_ptr<cpu::Job> job;  // null if nothing matches
    int last = 0;                   // the index of the last node that the job replaces
};

Fusion fuse(const Graph& graph, int first, int threads);

// Whether a node is a matrix product that Strata has a kernel of its own for.
bool is_native_product(const Tensor* node);

}  // namespace strata::ggml
