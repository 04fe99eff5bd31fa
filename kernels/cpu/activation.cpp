#include "cpu/activation.h"

#include <algorithm>
#include <cmath>

namespace strata::cpu {

Activation Activation::swiglu(Gating gating) {
    Activation activation;
    activation.gated(kGates, kUps, gating);
    return activation;
}

Activation::Value Activation::add(const Step& step) {
    if (step.left == kUnknown || step.right == kUnknown || size_ == kMostSteps) return kUnknown;
    steps_[size_++] = step;
    return kUps + size_;
}

Activation::Value Activation::gated(Value gate, Value up, Gating gating) {
    return add({Kind::Gated, gate, up, {gating.alpha, gating.limit, gating.shift}});
}

Activation::Value Activation::product(Value left, Value right) { return add({Kind::Product, left, right, {}}); }

Activation::Value Activation::affine(Value value, float factor, float offset) {
    return add({Kind::Affine, value, value, {factor, offset}});
}

Activation::Value Activation::clamp(Value value, float low, float high) {
    return add({Kind::Clamp, value, value, {low, high}});
}

Activation::Value Activation::sigmoid(Value value) { return add({Kind::Sigmoid, value, value, {}}); }

Activation::Value Activation::relu(Value value) { return clamp(value, 0, INFINITY); }

Activation::Value Activation::silu(Value value) { return product(value, sigmoid(value)); }

// The usual approximation by tanh, as in ggml: x * sigmoid(sqrt(8 / pi) * (x + 0.044715 * x^3)).
Activation::Value Activation::gelu(Value value) {
    constexpr float kSlope = 1.5957691216f;
    return product(value, sigmoid(product(value, affine(product(value, value), 0.044715f * kSlope, kSlope))));
}

Activation::Value Activation::tanh(Value value) { return affine(sigmoid(affine(value, 2, 0)), 2, -1); }

void Activation::Step::update(float* lefts, const float* rights, int count, const VectorOps& vectors) const {
    const float first = parameters[0], second = parameters[1];
    switch (kind) {
        case Kind::Gated:
            return vectors.gate(lefts, rights, count, {first, second, parameters[2]});
        case Kind::Sigmoid:
            return vectors.sigmoid(lefts, count);
        case Kind::Product:
            for (int index = 0; index < count; ++index) lefts[index] *= rights[index];
            return;
        case Kind::Affine:
            for (int index = 0; index < count; ++index) lefts[index] = lefts[index] * first + second;
            return;
        case Kind::Clamp:
            for (int index = 0; index < count; ++index) lefts[index] = std::min(std::max(lefts[index], first), second);
            return;
    }
}

void Activation::apply(float* gates, const float* ups, int count, const VectorOps& vectors) const {
    const Step& first = steps_[0];
    if (size_ == 1 && first.left == kGates && first.right == kUps) return first.update(gates, ups, count, vectors);
    constexpr int kPiece = 256;
    float results[kMostSteps][kPiece];
    for (int start = 0; start < count; start += kPiece) {
        const int size = std::min(kPiece, count - start);
        const auto at = [&](Value value) -> const float* {
            return value == kGates ? gates + start : value == kUps ? ups + start : results[value - kUps - 1];
        };
        for (int index = 0; index < size_; ++index) {
            std::copy_n(at(steps_[index].left), size, results[index]);
            steps_[index].update(results[index], at(steps_[index].right), size, vectors);
        }
        std::copy_n(at(kUps + size_), size, gates + start);
    }
}

}  // namespace strata::cpu
