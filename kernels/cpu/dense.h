// A plain matrix product: attention's projections, shared experts and the output head.
#pragma once

#include "cpu/job.h"
#include "cpu/matrix.h"

namespace strata::cpu {

struct DenseProduct {
    Weights weights;
    int tokens;
    Rows<const float> inputs;
    Rows<float> outputs;
};

class DenseJob final : public Job {
public:
    DenseJob(const DenseProduct& product, int threads);
    void run(int thread) override;

    // For a job that runs this one as a part of itself.
    void wait() { multiplying_.wait(bands_ * blocks_); }

private:
    void multiply(int thread, int band, int block);

    DenseProduct dense_;
    int threads_, task_rows_;
    int bands_, blocks_;  // a task multiplies a band of rows by a block of tokens
    size_t input_bytes_, inputs_, pointers_, scratch_;
    Phase quantizing_, multiplying_;
};

}  // namespace strata::cpu
