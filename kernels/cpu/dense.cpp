#include "cpu/dense.h"

namespace strata::cpu {
namespace {

constexpr int kLeastBlockTokens = 64;  // each block unpacks the weights again
constexpr int kMostUnsharedTokens = 2;
constexpr size_t kMostPrefetched = 384 << 10;  // bytes: what a core's second-level cache can hold meanwhile

}  // namespace

DenseJob::DenseJob(const DenseProduct& product, int threads)
    : dense_(product),
      threads_(threads),
      task_rows_(rows_per_task(product.weights.rows, threads, kRowMultiple, product.tokens > 16 ? 32 : 512)),
      bands_(divide_up(product.weights.rows, task_rows_)),
      blocks_(
          std::max(1, std::min(kTasksPerThread * threads / std::max(bands_, 1), product.tokens / kLeastBlockTokens))),
      shares_inputs_(product.tokens > kMostUnsharedTokens),
      input_bytes_(product.weights.kernel->quantize == copy_floats
                       ? 0
                       : product.weights.kernel->input_bytes(product.weights.columns)),
      inputs_((shares_inputs_ ? shared_ : private_).add(product.tokens * input_bytes_)),
      pointers_(private_.add(product.tokens * sizeof(uint8_t*))),
      scratch_(private_.add(scratch_bytes(product.weights.columns))) {}

void DenseJob::run(int thread) {
    const Weights& weights = dense_.weights;
    uint8_t* const inputs = shares_inputs_ ? shared(inputs_) : own(thread, inputs_);
    const auto input = [&](int token) { return inputs + token * input_bytes_; };
    for (int token = 0; token < dense_.tokens; ++token) {
        own<const uint8_t*>(thread, pointers_)[token] =
            input_bytes_ ? input(token) : reinterpret_cast<const uint8_t*>(dense_.inputs.at(token));
    }
    const auto quantize = [&](int token) {
        weights.kernel->quantize(dense_.inputs.at(token), input(token), weights.columns);
    };
    const int quantized = input_bytes_ ? dense_.tokens : 0;
    if (shares_inputs_) {
        quantizing_.run_and_wait(quantized, quantize);
    } else {
        for (int token = 0; token < quantized; ++token) quantize(token);
    }
    multiplying_.run(bands_ * blocks_, [&](int task) { multiply(thread, task % bands_, task / bands_); });
}

Upcoming DenseJob::first_weights(int thread) const {
    const Weights& weights = dense_.weights;
    const int row = std::min(thread * task_rows_, weights.rows), rows = std::min(task_rows_, weights.rows - row);
    return {weights.at(0, row), weights.at(0, row) + std::min(rows * weights.row_bytes, kMostPrefetched)};
}

void DenseJob::multiply(int thread, int band, int block) {
    const Weights& weights = dense_.weights;
    const int row = band * task_rows_, token = dense_.tokens * block / blocks_;
    Product product = weights.product(0, row, std::min(task_rows_, weights.rows - row), own(thread, scratch_));
    product.inputs = own<const uint8_t*>(thread, pointers_) + token;
    product.tokens = dense_.tokens * (block + 1) / blocks_ - token;
    product.outputs = dense_.outputs.at(token) + row;
    product.output_stride = dense_.outputs.stride / sizeof(float);
    // Threads mostly take tasks in turn.
    if (band + threads_ < bands_) product.upcoming = weights.at(0, row + threads_ * task_rows_);
    weights.kernel->multiply(*weights.kernel, product);
}

}  // namespace strata::cpu
