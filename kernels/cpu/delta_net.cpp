#include "cpu/delta_net.h"

#include <cmath>

namespace strata::cpu {
namespace {

constexpr int kBandRows = 32;

}  // namespace

void DeltaNetJob::run_band(int head, int sequence, int row) {
    const int size = net_.size, key_head = head % net_.key_heads;
    DeltaStep step{};
    step.size = size;
    step.rows = std::min(kBandRows, size - row);
    step.decays_by_column = net_.decays_by_column;
    step.scale = 1 / std::sqrt(float(size));
    step.before = net_.first_states[sequence] + (size_t(head) * size + row) * size;
    for (int token = 0; token < net_.tokens; ++token) {
        // Tokens with no snapshot of their own work in the oldest one's place.
        const int back = std::min(net_.tokens - 1 - token, net_.snapshots - 1);
        step.after = net_.last_states.at<float>(head, sequence, back) + row * size;
        step.query = net_.queries.at<float>(key_head, token, sequence);
        step.key = net_.keys.at<float>(key_head, token, sequence);
        step.values = net_.values.at<float>(head, token, sequence) + row;
        step.log_decays = net_.log_decays.at<float>(head, token, sequence);
        step.rate = *net_.rates.at<float>(head, token, sequence);
        step.outputs = net_.outputs.at<float>(head, token, sequence) + row;
        update_(step);
        step.before = step.after;
    }
}

void DeltaNetJob::run(int) {
    updating_.run(net_.heads * net_.sequences, [this](int task) {
        for (int row = 0; row < net_.size; row += kBandRows) run_band(task % net_.heads, task / net_.heads, row);
    });
}

}  // namespace strata::cpu
