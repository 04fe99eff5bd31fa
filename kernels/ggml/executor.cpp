#include "ggml/executor.h"

#include <cstring>
#include <new>

#include "ggml/fusion.h"
#include "ggml/host.h"

namespace strata::ggml {

Tensor* Executor::custom_node(cpu::Job& job) {
    const auto run = [](Tensor*, int thread, int, void* job) { static_cast<cpu::Job*>(job)->run(thread); };
    const CustomOp operation{run, kAllThreads, &job};
    Tensor& node = custom_nodes_.emplace_back();
    node.op = Op::Custom;
    node.flags = kFlagCompute;
    std::fill_n(node.ne, 4, 1);
    std::memcpy(node.op_params, &operation, sizeof operation);
    return &node;
}

void Executor::rewrite(const Graph& graph) {
    nodes_.clear();
    custom_nodes_.clear();
    jobs_.clear();
    size_t lines = 0;
    for (int index = 0; index < graph.n_nodes; ++index) {
        Fusion fusion = fuse(graph, index, threads_);
        if (!fusion.job) {
            nodes_.push_back(graph.nodes[index]);
            continue;
        }
        nodes_.push_back(custom_node(*fusion.job));
        lines = std::max(lines, fusion.job->workspace_bytes(threads_) / sizeof(Line));
        jobs_.push_back(std::move(fusion.job));
        index = fusion.last;
    }
    if (lines > workspace_lines_) {
        workspace_.reset(new Line[lines]);
        workspace_lines_ = lines;
    }
    for (const auto& job : jobs_) job->attach(reinterpret_cast<uint8_t*>(workspace_.get()));
}

Status Executor::compute(const Graph& graph, ThreadPool* pool) {
    try {
        rewrite(graph);
    } catch (const std::bad_alloc&) {
        return Status::AllocationFailed;
    }
    Graph rewritten = graph;
    rewritten.nodes = nodes_.data();
    rewritten.n_nodes = int(nodes_.size());
    rewritten.uid = 0;
    host().cpu_set_threads(cpu_, threads_);
    host().cpu_set_thread_pool(cpu_, pool);
    return cpu_->graph_compute(cpu_, &rewritten);
}

}  // namespace strata::ggml
