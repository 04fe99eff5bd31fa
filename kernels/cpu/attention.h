// Attention over an F16 KV cache. The heads that share a KV head, and neighbouring tokens, share each read of it.
#pragma once

#include "cpu/attention_tile.h"
#include "cpu/job.h"

namespace strata::cpu {

// Rows numbered by three indices. Strides are in bytes.
struct Grid {
    uint8_t* data;
    size_t strides[3];

    template <class Item>
    Item* at(int first, int second, int third) const {
        return data ? reinterpret_cast<Item*>(data + first * strides[0] + second * strides[1] + third * strides[2])
                    : nullptr;
    }
};

// A slice is a run of tokens with a mask, and perhaps a list of cells, of its own.
struct Attention {
    int tokens, heads, kv_heads, slices, cells, key_size, value_size;
    float scale;
    Grid queries, outputs;  // by token, head and slice
    Grid keys, values;      // by cell, KV head and slice
    Grid masks;             // by token, 0 and slice
    Grid cell_lists;        // by 0, 0 and slice; optional
    const float* sinks;     // by head: a score that takes a share of the softmax and adds no value; optional
};

class AttentionJob final : public Job {
public:
    AttentionJob(const Attention& attention, AttendFunction attend, int threads);
    void run(int thread) override;

private:
    struct Place {
        int slice, kv_head, first_query, queries;
    };

    Place place_of(int tile) const;
    void attend_part(int thread, int tile, int part, float* results);
    void merge(int tile, float* results);

    Attention attention_;
    AttendFunction attend_;
    int group_, tiles_per_head_, tiles_, parts_;
    size_t result_floats_, results_, scratch_;
    Phase attending_, merging_;
};

}  // namespace strata::cpu
