// One layer's experts: where they are on the host, and the slots that it has on the GPU.
#pragma once

#include <cstring>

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
    const uint8_t* pinned = nullptr;  // known once a graph has shown the tensor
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
        return std::all_of(stacks.begin(), stacks.end(), [](const Stack& stack) { return stack.pinned; });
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

    // A copy of a stack's tensor that shows stacks on the GPU in its place.
    Tensor stand_in(const Tensor* weights, Buffer* buffer, uint8_t* place, int count) const {
        Tensor tensor = *weights;
        tensor.buffer = buffer;
        tensor.data = place + stack_offset(stack_of(weights), count);
        tensor.ne[2] = count;
        tensor.nb[3] = count * tensor.nb[2];
        return tensor;
    }

    // From the pinned experts to stacks on the GPU.
    Mover mover_to(uint8_t* place, int count) const {
        Mover mover{};
        for (size_t stack = 0; stack < stacks.size(); ++stack) {
            mover.from[stack] = stacks[stack].pinned;
            mover.to[stack] = place + stack_offset(stack, count);
            mover.bytes[stack] = stacks[stack].matrix_bytes;
        }
        return mover;
    }
};

}  // namespace strata::gpu
