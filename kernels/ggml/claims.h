// Which operations Strata asks ggml's scheduler for.
#pragma once

#include "ggml/abi.h"

namespace strata::ggml {

bool claims_operation(const Tensor* node);

// Whether the weights that `probe` reads should stay as they are mapped, for Strata's kernels.
bool claims_weights(const Tensor* probe);

}  // namespace strata::ggml
