// Runs the part of a graph that the scheduler gives to Strata.
//
// Each run of nodes that Strata has a job for is replaced by one custom node, and the result goes to a ggml CPU
// backend. So the jobs run on ggml's threads, with no second pool spinning against it, and any node that turns out
// not to match is still computed.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "cpu/job.h"
#include "ggml/abi.h"

namespace strata::ggml {

class Executor {
public:
    explicit Executor(Backend* cpu) : cpu_(cpu) {}
    Executor(const Executor&) = delete;
    ~Executor() { cpu_->free(cpu_); }

    void set_threads(int threads) { threads_ = threads; }
    Status compute(const Graph& graph, ThreadPool* pool);

private:
    struct alignas(cpu::kCacheLine) Line {
        uint8_t bytes[cpu::kCacheLine];
    };

    void rewrite(const Graph& graph);
    Tensor* custom_node(cpu::Job& job);

    Backend* cpu_;
    int threads_ = 1;
    std::vector<Tensor*> nodes_;
    std::deque<Tensor> custom_nodes_;
    std::vector<std::unique_ptr<cpu::Job>> jobs_;
    std::unique_ptr<Line[]> workspace_;
    size_t workspace_lines_ = 0;
};

}  // namespace strata::ggml
