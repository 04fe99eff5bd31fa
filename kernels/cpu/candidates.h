// Picks the best tokens out of a row of logits, so that llama.cpp's samplers needn't sort the vocabulary.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace strata::cpu {

// As llama_token_data.
struct Candidate {
    int32_t id;
    float logit;
    float probability;
};

// Fills `best` with up to `most` tokens, in no order, and returns how many. Minus infinity is never picked.
inline int best_candidates(const float* logits, int size, Candidate* best, int most) {
    constexpr int kBlock = 32;
    const auto better = [](const Candidate& left, const Candidate& right) { return left.logit > right.logit; };
    int count = 0;
    float bar = -INFINITY;
    for (int first = 0; first < size; first += kBlock) {
        int passes = first + kBlock > size;
        if (!passes) {
            for (int n = 0; n < kBlock; ++n) passes += logits[first + n] > bar;  // the compiler vectorizes this
        }
        for (int id = first; passes && id < std::min(first + kBlock, size); ++id) {
            if (!(logits[id] > bar)) continue;
            if (count == most) std::pop_heap(best, best + count--, better);
            best[count++] = {id, logits[id], 0};
            std::push_heap(best, best + count, better);
            if (count == most) bar = best[0].logit;
        }
    }
    return count;
}

}  // namespace strata::cpu
