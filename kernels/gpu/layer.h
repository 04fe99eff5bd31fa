// One layer's experts: where they are on the host, and the slots that it has on the GPU.
#pragma once

#include <cstring>

#include "ggml/block.h"
#include "gpu/kernels.h"
#include "gpu/resources.h"
#include "gpu/slot_table.h"
#include "tiers/catalog.h"

namespace strata::gpu {

// One matrix of every expert.
struct Stack {
    std::string name;
    std::shared_ptr<tiers::File> file;
    uint64_t offset;
    size_t matrix_bytes;

    // These are known once a graph has shown the tensor.
    ggml::ExpertName name_says = {};
    const uint8_t* memory = nullptr;  // null if it is only mapped, when touching it may fail with a signal
    bool is_pinned = false;
};

struct Layer {
    Layer(int number, int used, const std::vector<float>& profile)
        : number(number), experts(int(profile.size())), used(used), table(profile) {}

    int number;  // under which its routes are counted, or -1 in a draft head
    int experts, used;
    std::vector<Stack> stacks;
    SlotTable table;
    uint8_t* start = nullptr;  // of its slots
    int slots = 0;
    bool filled = false;

    bool is_heads() const { return number < 0; }

    // On the GPU, stacks of `count` matrices follow one another, each with its padding.
    size_t stack_offset(size_t stack, int count) const {
        size_t offset = 0;
        for (size_t index = 0; index < stack; ++index) offset += aligned(count * stacks[index].matrix_bytes + kPadding);
        return offset;
    }
    size_t bytes_for(int count) const { return stack_offset(stacks.size(), count); }
    Span region() const { return {start, bytes_for(slots)}; }

    bool is_pinned() const {
        return std::all_of(stacks.begin(), stacks.end(), [](const Stack& stack) { return stack.is_pinned; });
    }

    size_t expert_bytes() const {
        size_t bytes = 0;
        for (const Stack& stack : stacks) bytes += stack.matrix_bytes;
        return bytes;
    }

    // Which stack a tensor is, or -1.
    int stack_of(const Tensor* weights) const {
        for (size_t index = 0; index < stacks.size(); ++index) {
            if (stacks[index].name == weights->name) return int(index);
        }
        return -1;
    }
};

// Room on the GPU for `capacity` of a layer's experts.
struct Stacks {
    const Layer* layer = nullptr;
    uint8_t* start = nullptr;
    int capacity = 0;

    uint8_t* matrix(size_t stack, int index) const {
        return start + layer->stack_offset(stack, capacity) + index * layer->stacks[stack].matrix_bytes;
    }
    Span span() const { return {start, capacity ? layer->bytes_for(capacity) : 0}; }
};

inline Stacks slots_of(const Layer& layer) { return {&layer, layer.start, layer.slots}; }

}  // namespace strata::gpu
