#include "cpu/experts.h"

#include <array>
#include <cstring>

namespace strata::cpu {
namespace {

constexpr int kGroupTokens = 128;  // bounds each thread's buffers, and keeps a group's inputs in its cache
constexpr int kMostTaskRows = 256;

}  // namespace

ExpertJob::ExpertJob(const ExpertBlock& block, int threads)
    : block_(block),
      threads_(threads),
      routes_at_most_(block.tokens * block.slots),
      hidden_step_(block.down.kernel->granule),
      output_step_(rows_per_task(block.down.rows, threads, kRowMultiple, block.tokens > 16 ? 64 : kMostTaskRows)),
      shares_input_(block.gate.kernel->quantize == block.up.kernel->quantize),
      gate_input_bytes_(block.gate.kernel->input_bytes(block.gate.columns)),
      up_input_bytes_(block.up.kernel->input_bytes(block.up.columns)),
      hidden_bytes_(block.down.kernel->input_bytes(block.down.columns)),
      gate_inputs_(shared_.add(block.tokens * gate_input_bytes_)),
      up_inputs_(shares_input_ ? gate_inputs_ : shared_.add(block.tokens * up_input_bytes_)),
      hidden_(shared_.add(routes_at_most_ * hidden_bytes_)),
      gate_pointers_(shared_.add(routes_at_most_ * sizeof(uint8_t*))),
      up_pointers_(shared_.add(routes_at_most_ * sizeof(uint8_t*))),
      hidden_pointers_(shared_.add(routes_at_most_ * sizeof(uint8_t*))),
      routes_(shared_.add(routes_at_most_ * sizeof(Route))),
      groups_(shared_.add(routes_at_most_ * sizeof(Group))),
      cursors_(shared_.add(block.experts * sizeof(int))),
      results_(private_.add(kGroupTokens * std::max(2 * hidden_step_, output_step_) * sizeof(float))),
      scratch_(private_.add(scratch_bytes(std::max(block.gate.columns, block.down.columns)))) {}

void ExpertJob::run(int thread) {
    preparing_.run_and_wait(block_.tokens + 1, [&](int task) { task ? quantize_input(task - 1) : group_routes(); });
    const int steps = divide_up(block_.gate.rows, hidden_step_);
    expanding_.run_and_wait(group_count_ * steps, [&](int task) {
        const Group* groups = shared<Group>(groups_);
        const int next = task + threads_;  // threads mostly take tasks in turn
        const uint8_t* upcoming = next < group_count_ * steps
                                      ? block_.gate.at(groups[next / steps].expert, next % steps * hidden_step_)
                                      : nullptr;
        compute_hidden(thread, groups[task / steps], task % steps * hidden_step_, upcoming);
    });
    // A task owns a band of output rows for all tokens. So no two threads add to one value, and sums are taken in
    // the same order however many threads there are.
    contracting_.run(divide_up(block_.down.rows, output_step_),
                     [&](int task) { compute_output(thread, task * output_step_); });
}

// A counting sort of the (token, slot) pairs by expert. Unrouted pairs go to the end of the list.
void ExpertJob::group_routes() {
    int* cursors = shared<int>(cursors_);
    std::fill_n(cursors, block_.experts, 0);
    const auto routed = [this](int id) { return id >= 0 && id < block_.experts; };
    for (int token = 0; token < block_.tokens; ++token) {
        for (int slot = 0; slot < block_.slots; ++slot) {
            if (const int id = block_.ids.at(token)[slot]; routed(id)) ++cursors[id];
        }
    }
    for (int expert = 0; expert < block_.experts; ++expert) {
        const int count = cursors[expert];
        if (count == 0) continue;
        if (block_.counts) block_.counts[expert].fetch_add(count, std::memory_order_relaxed);
        for (int done = 0; done < count; done += kGroupTokens) {
            shared<Group>(groups_)[group_count_++] = {expert, route_count_ + done,
                                                      std::min(kGroupTokens, count - done)};
        }
        cursors[expert] = route_count_;
        route_count_ += count;
    }
    int unrouted = route_count_;
    for (int token = 0; token < block_.tokens; ++token) {
        for (int slot = 0; slot < block_.slots; ++slot) {
            const int id = block_.ids.at(token)[slot], index = routed(id) ? cursors[id]++ : unrouted++;
            const float weight = block_.router_weights ? *block_.router_weights.at(token, slot) : 1;
            shared<Route>(routes_)[index] = {token, slot, weight};
            shared<uint8_t*>(gate_pointers_)[index] = shared(gate_inputs_ + token * gate_input_bytes_);
            shared<uint8_t*>(up_pointers_)[index] = shared(up_inputs_ + token * up_input_bytes_);
            shared<uint8_t*>(hidden_pointers_)[index] = shared(hidden_ + index * hidden_bytes_);
        }
    }
}

void ExpertJob::quantize_input(int token) {
    const float* input = block_.inputs.at(token);
    block_.gate.kernel->quantize(input, shared(gate_inputs_ + token * gate_input_bytes_), block_.gate.columns);
    if (!shares_input_)
        block_.up.kernel->quantize(input, shared(up_inputs_ + token * up_input_bytes_), block_.up.columns);
}

// results[route * rows + n] is row `row + n` of the expert's matrix times that route's input, plus any bias.
void ExpertJob::project(int thread, int role, const Group& group, int row, int rows, float* results,
                        const uint8_t* upcoming) {
    const Weights& weights = *std::array{&block_.gate, &block_.up, &block_.down}[role];
    const Rows<const float> bias = std::array{block_.gate_bias, block_.up_bias, block_.down_bias}[role];
    Product product = weights.product(group.expert, row, rows, own(thread, scratch_));
    if (block_.source) product.weights = block_.source->matrix(group.expert, role) + row * weights.row_bytes;
    product.inputs =
        shared<const uint8_t*>(std::array{gate_pointers_, up_pointers_, hidden_pointers_}[role]) + group.first;
    product.tokens = group.count;
    product.outputs = results;
    product.output_stride = rows;
    product.upcoming = block_.source ? nullptr : upcoming;
    weights.kernel->multiply(*weights.kernel, product);
    for (int index = 0; bias && index < group.count; ++index) {
        block_.vectors->add_scaled(results + index * rows, bias.at(group.expert) + row, rows, 1);
    }
}

void ExpertJob::compute_hidden(int thread, const Group& group, int column, const uint8_t* upcoming) {
    const int width = std::min(hidden_step_, block_.gate.rows - column);
    float *gates = own<float>(thread, results_), *ups = gates + group.count * width;
    project(thread, kGate, group, column, width, gates, block_.up.at(group.expert, column));
    project(thread, kUp, group, column, width, ups, upcoming);
    block_.vectors->gate(gates, ups, group.count * width, block_.gating);
    const Kernel& down = *block_.down.kernel;
    for (int index = 0; index < group.count; ++index) {
        uint8_t* hidden = shared<uint8_t*>(hidden_pointers_)[group.first + index];
        down.quantize(gates + index * width, hidden + down.input_bytes(column), width);
    }
}

void ExpertJob::clear_outputs(int row, int rows) {
    if (block_.keeps_unrouted) return;
    if (block_.router_weights) {
        for (int token = 0; token < block_.tokens; ++token) std::fill_n(block_.outputs.at(token) + row, rows, 0.0f);
        return;
    }
    for (int index = route_count_; index < routes_at_most_; ++index) {
        const Route& route = shared<Route>(routes_)[index];
        std::fill_n(block_.outputs.at(route.token, route.slot) + row, rows, 0.0f);
    }
}

void ExpertJob::compute_output(int thread, int row) {
    const int rows = std::min(output_step_, block_.down.rows - row);
    clear_outputs(row, rows);
    float* results = own<float>(thread, results_);
    const Group* groups = shared<Group>(groups_);
    for (int number = 0; number < group_count_; ++number) {
        const Group& group = groups[number];
        const uint8_t* upcoming = number + 1 < group_count_ ? block_.down.at(groups[number + 1].expert, row) : nullptr;
        project(thread, kDown, group, row, rows, results, upcoming);
        for (int index = 0; index < group.count; ++index) {
            const Route& route = shared<Route>(routes_)[group.first + index];
            const float* result = results + index * rows;
            if (block_.router_weights) {
                block_.vectors->add_scaled(block_.outputs.at(route.token) + row, result, rows, route.weight);
            } else {
                std::memcpy(block_.outputs.at(route.token, route.slot) + row, result, rows * sizeof(float));
            }
        }
    }
}

}  // namespace strata::cpu
