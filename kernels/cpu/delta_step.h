// One token's update of some rows of a DeltaNet head's state. See delta_net.h.
#pragma once

namespace strata::cpu {

constexpr int kMostDeltaSize = 256;

struct DeltaStep {
    int size;  // of a row: a multiple of 8, up to kMostDeltaSize
    int rows;  // a multiple of 4
    const float* before;
    float* after;  // may be `before`
    const float *query, *key;
    const float* log_decays;
    bool decays_by_column;  // or else there is one for all
    float rate, scale;
    const float* values;  // by row, as are the outputs
    float* outputs;
};

using DeltaFunction = void (*)(const DeltaStep&);

}  // namespace strata::cpu
