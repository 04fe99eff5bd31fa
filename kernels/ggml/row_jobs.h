// Steps between the products that ggml computes an element at a time: norms, sigmoids, hyper-connections, and the
// store of a convolution's window.
#pragma once

#include "ggml/fusion.h"

namespace strata::ggml {

Fusion fuse_rows(const Graph& graph, int index);

}  // namespace strata::ggml
