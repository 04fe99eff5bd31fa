// What an expert does between its first products and its last, as a short list of steps on rows of values.
#pragma once

#include <array>

#include "cpu/kernel.h"

namespace strata::cpu {

// Values are numbered: the gate's, the up product's, and then each step's result. The last is the activation's.
class Activation {
public:
    using Value = int;
    static constexpr Value kGates = 0, kUps = 1;
    static constexpr Value kUnknown = -1;  // what any step gives that takes it, or that there is no room for

    static Activation swiglu(Gating gating);

    Value gated(Value gate, Value up, Gating gating);
    Value product(Value left, Value right);
    Value affine(Value value, float factor, float offset);
    Value clamp(Value value, float low, float high);
    Value sigmoid(Value value);
    Value relu(Value value);
    Value silu(Value value);
    Value gelu(Value value);
    Value tanh(Value value);

    // The result replaces `gates`. With no steps, it is `ups`.
    void apply(float* gates, const float* ups, int count, const VectorOps& vectors) const;

private:
    enum class Kind { Gated, Product, Affine, Clamp, Sigmoid };

    struct Step {
        Kind kind;
        Value left, right;
        float parameters[3];

        void update(float* lefts, const float* rights, int count, const VectorOps& vectors) const;
    };

    static constexpr int kMostSteps = 16;

    Value add(const Step& step);

    std::array<Step, kMostSteps> steps_{};
    int size_ = 0;
};

}  // namespace strata::cpu
