// Gives routed experts to Strata's jobs: a whole block where its shape is known, and otherwise each product alone,
// with ggml computing what lies between.
#pragma once

#include "ggml/fusion.h"

namespace strata::ggml {

Fusion fuse_experts(const Graph& graph, int first, int threads);

}  // namespace strata::ggml
