// Gives routed experts to Strata's jobs: a whole block where its shape is known, and otherwise each product alone,
// with ggml computing what lies between.
#pragma once

#include "ggml/fusion.h"

namespace strata::ggml {

Fusion fuse_experts(const Graph& graph, int first, int threads);

// Shows the disk tier a product, in case it is a router's.
void note_if_router(const Tensor* product);

}  // namespace strata::ggml
