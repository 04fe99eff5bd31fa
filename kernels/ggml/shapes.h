// Questions about the shape and storage of a tensor.
#pragma once

#include "ggml/tensors.h"

namespace strata::ggml {

inline int64_t elements_of(const Tensor* tensor) {
    return tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

// The tensor whose memory it is in.
inline const Tensor* owner_of(const Tensor* tensor) { return tensor->view_src ? tensor->view_src : tensor; }

// Whether it is floats, in order and with no gaps.
inline bool is_dense(const Tensor* tensor) {
    size_t stride = sizeof(float);
    for (int axis = 0; axis < 4; stride *= tensor->ne[axis++]) {
        if (tensor->ne[axis] > 1 && tensor->nb[axis] != stride) return false;
    }
    return tensor->type == Type::F32;
}

}  // namespace strata::ggml
