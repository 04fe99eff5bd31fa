// Which operations Strata asks ggml's scheduler for.
#pragma once

#include "ggml/abi.h"

namespace strata::ggml {

bool claims_operation(const Tensor* node);

// Whether the weights that `probe` reads should stay as they are mapped, for Strata's kernels.
bool claims_weights(const Tensor* probe);

// Why some attention that llama.cpp has offered, with no GPU, was left to ggml. Empty if none was.
const char* why_attention_is_left();

}  // namespace strata::ggml
