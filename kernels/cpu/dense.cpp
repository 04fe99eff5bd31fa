#include "cpu/dense.h"

namespace strata::cpu {

DenseJob::DenseJob(const DenseProduct& product, int threads)
    : dense_(product),
      threads_(threads),
      task_rows_(rows_per_task(product.weights.rows, threads, kRowMultiple, product.tokens > 16 ? 32 : 512)),
      input_bytes_(product.weights.kernel->input_bytes(product.weights.columns)),
      inputs_(shared_.add(product.tokens * input_bytes_)),
      pointers_(shared_.add(product.tokens * sizeof(uint8_t*))),
      scratch_(private_.add(scratch_bytes(product.weights.columns))) {}

void DenseJob::run(int thread) {
    const Weights& weights = dense_.weights;
    const auto inputs = shared<const uint8_t*>(pointers_);
    quantizing_.run_and_wait(dense_.tokens, [&](int token) {
        uint8_t* input = shared(inputs_ + token * input_bytes_);
        weights.kernel->quantize(dense_.inputs.at(token), input, weights.columns);
        inputs[token] = input;
    });
    multiplying_.run(divide_up(weights.rows, task_rows_), [&](int task) {
        const int row = task * task_rows_;
        Product product = weights.product(0, row, std::min(task_rows_, weights.rows - row), own(thread, scratch_));
        product.inputs = inputs;
        product.tokens = dense_.tokens;
        product.outputs = dense_.outputs.at(0) + row;
        product.output_stride = dense_.outputs.stride / sizeof(float);
        // Threads mostly take tasks in turn.
        if (const int next = row + threads_ * task_rows_; next < weights.rows) product.upcoming = weights.at(0, next);
        weights.kernel->multiply(*weights.kernel, product);
    });
}

}  // namespace strata::cpu
