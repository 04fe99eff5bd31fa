// One layer's routed experts, fused: gate, up, SwiGLU, down and, optionally, the router's weighted sum.
#pragma once

#include "cpu/job.h"
#include "cpu/matrix.h"

namespace strata::cpu {

enum Role { kGate, kUp, kDown, kRoles };

// Supplies experts from somewhere other than the mapped file.
class ExpertSource {
public:
    virtual ~ExpertSource() = default;

    // It may have to wait for it.
    virtual const uint8_t* matrix(int expert, int role) = 0;
};

struct ExpertBlock {
    Weights gate, up, down;
    Rows<const float> gate_bias, up_bias, down_bias;  // by expert; optional
    Gating gating;
    const VectorOps* vectors;
    int experts;
    int slots;  // experts used per token
    int tokens;
    Rows<const float> inputs;          // by token
    Rows<const int32_t> ids;           // by token; -1 marks a slot that is computed elsewhere, and counts as zero here
    Rows<const float> router_weights;  // by token and slot; optional
    Rows<float> outputs;               // by token if there are router weights, else by token and slot
    std::atomic<uint64_t>* counts;     // tokens routed to each expert so far; optional
    ExpertSource* source;              // optional
    bool keeps_unrouted;               // leaves the outputs of ids of -1 as they are
};

// `outputs` may overlap `inputs`, `ids` and `router_weights`, as ggml's allocator is free to make it.
class ExpertJob final : public Job {
public:
    ExpertJob(const ExpertBlock& block, int threads);
    void run(int thread) override;

    // For a job that runs this one as a part of itself.
    void redirect(const Rows<float>& outputs) { block_.outputs = outputs; }
    void wait() { contracting_.wait(divide_up(block_.down.rows, output_step_)); }

private:
    struct Route {
        int token;
        int slot;
        float weight;
    };

    // Consecutive routes that go to one expert.
    struct Group {
        int expert;
        int first;
        int count;
    };

    void group_routes();
    void quantize_input(int token);
    void compute_hidden(int thread, const Group& group, int column, const uint8_t* upcoming);
    void compute_output(int thread, int row);
    void clear_outputs(int row, int rows);
    void project(int thread, int role, const Group& group, int row, int rows, float* results, const uint8_t* upcoming);

    ExpertBlock block_;
    int threads_, routes_at_most_, hidden_step_, output_step_, group_count_ = 0, route_count_ = 0;
    bool shares_input_;
    size_t gate_input_bytes_, up_input_bytes_, hidden_bytes_;
    size_t gate_inputs_, up_inputs_, hidden_, gate_pointers_, up_pointers_, hidden_pointers_;
    size_t routes_, groups_, cursors_, results_, scratch_;
    Phase preparing_, expanding_, contracting_;
};

}  // namespace strata::cpu
