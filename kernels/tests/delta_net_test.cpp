#include "cpu/delta_net.h"

#include "tests/support.h"

namespace strata::tests {
namespace {

constexpr int kHeads = 4, kKeyHeads = 2, kSequences = 2;

// Random rows, by head, token and sequence.
struct Table {
    std::vector<float> values;
    cpu::Grid grid;

    Table(size_t size, size_t first, size_t second, size_t third, float spread)
        : values(random_floats(size * first * second * third, spread)),
          grid{reinterpret_cast<uint8_t*>(values.data()), {4 * size, 4 * size * first, 4 * size * first * second}} {}
};

// The rule as it is written down, for one row of one head. Appends the row's outputs and snapshots.
void follow_row(const cpu::DeltaNet& net, int head, int sequence, int row, std::vector<double>& expected,
                std::vector<const float*>& places) {
    const float* first = net.first_states[sequence] + (head * net.size + row) * net.size;
    std::vector<double> state(first, first + net.size);
    for (int token = 0; token < net.tokens; ++token) {
        const float *key = net.keys.at<float>(head % kKeyHeads, token, sequence),
                    *query = net.queries.at<float>(head % kKeyHeads, token, sequence);
        double error = net.values.at<float>(head, token, sequence)[row], output = 0;
        for (int n = 0; n < net.size; ++n) {
            state[n] *= std::exp(net.log_decays.at<float>(head, token, sequence)[net.decays_by_column ? n : 0]);
            error -= state[n] * key[n];
        }
        const int back = net.tokens - 1 - token;
        for (int n = 0; n < net.size; ++n) {
            state[n] += key[n] * error * *net.rates.at<float>(head, token, sequence);
            output += state[n] * query[n];
            if (back >= net.snapshots) continue;
            expected.push_back(state[n]);
            places.push_back(net.last_states.at<float>(head, sequence, back) + row * net.size + n);
        }
        expected.push_back(output / std::sqrt(net.size));
        places.push_back(net.outputs.at<float>(head, token, sequence) + row);
    }
}

// The first state is in the place of snapshot `start`, as it is after a draft has been rolled back.
void check_net(cpu::DeltaFunction update, int size, int tokens, int snapshots, int start, bool by_column) {
    const auto rows = [&](int heads, float spread) { return Table(size, heads, tokens, kSequences, spread); };
    const Table queries = rows(kKeyHeads, 1), keys = rows(kKeyHeads, 0.1f), values = rows(kHeads, 1),
                decays = rows(kHeads, 0.1f), rates = rows(kHeads, 0.5f), outputs = rows(kHeads, 1),
                states(size * size, kHeads, kSequences, std::max(snapshots, start + 1), 1);
    const cpu::DeltaNet net{size,         kHeads,
                            kKeyHeads,    tokens,
                            kSequences,   snapshots,
                            by_column,    queries.grid,
                            keys.grid,    values.grid,
                            decays.grid,  rates.grid,
                            outputs.grid, {states.grid.at<float>(0, 0, start), states.grid.at<float>(0, 1, start)},
                            states.grid};
    std::vector<double> expected;
    std::vector<const float*> places;
    for (int n = 0; n < kHeads * kSequences * size; ++n) {
        follow_row(net, n % kHeads, n / kHeads % kSequences, n / kHeads / kSequences, expected, places);
    }
    cpu::DeltaNetJob job(net, update);
    run_job(job, 3);
    std::vector<float> results;
    for (const float* place : places) results.push_back(*place);
    check(relative_error(results, expected) < 1e-5,
          "DeltaNet of size " + std::to_string(size) + ", " + std::to_string(tokens) + " tokens");
}

}  // namespace

void test_delta_net(cpu::Instructions instructions) {
    const cpu::DeltaFunction update = cpu::vector_ops(instructions).delta_step;
    if (!update) return;
    for (const int size : {8, 40, 128}) {
        for (const bool by_column : {false, true}) {
            check_net(update, size, 1, 1, 0, by_column);
            check_net(update, size, 1, 1, 2, by_column);
            check_net(update, size, 3, 3, 1, by_column);
            check_net(update, size, 9, 2, 0, by_column);
        }
    }
}

}  // namespace strata::tests
