// What an attention kernel is given: some queries, and a range of the cells of one KV head.
#pragma once

#include <cstddef>
#include <cstdint>

namespace strata::cpu {

constexpr int kTileQueries = 48;
constexpr int kBlockCells = 32;  // the cells, and both head sizes, must be multiples of this

struct AttentionTile {
    int queries, first_cell, end_cell, key_size, value_size;
    float scale;
    const float* query[kTileQueries];
    const uint16_t* mask[kTileQueries];  // half floats to add to the scores; minus infinity hides a cell
    const int32_t* cell_list;            // which row of the cache each cell is; optional
    const uint8_t *keys, *values;
    size_t key_stride, value_stride;
    float* peaks;    // out: each query's highest score
    float* totals;   // out: each query's sum of exp(score - peak)
    float* sums;     // out: each query's sum of values, weighted by the same
    float* scratch;  // kBlockCells * (key_size + value_size) floats
};

using AttendFunction = void (*)(const AttentionTile&);

}  // namespace strata::cpu
