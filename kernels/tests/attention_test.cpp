#include "cpu/attention.h"

#include <algorithm>

#include "tests/support.h"

namespace strata::tests {
namespace {

struct Case {
    int tokens, heads, kv_heads, slices, cells, key_size, value_size, threads;
    bool listed, sinks;
};

struct Halves {
    std::vector<float> values;
    std::vector<uint16_t> stored;

    explicit Halves(std::vector<float> wanted) : values(std::move(wanted)), stored(values.size()) {
        ggml::host().cpu_traits(Type::F16)->from_float(values.data(), stored.data(), values.size());
        ggml::host().type_traits(Type::F16)->to_float(stored.data(), values.data(), values.size());
    }
};

template <class Item>
cpu::Grid grid_of(std::vector<Item>& items, size_t first, size_t second, size_t third) {
    return {reinterpret_cast<uint8_t*>(items.data()),
            {first * sizeof(Item), second * sizeof(Item), third * sizeof(Item)}};
}

void check_case(const Case& c, cpu::AttendFunction attend) {
    std::vector<float> queries = random_floats(c.slices * c.tokens * c.heads * c.key_size, 2),
                       sinks = random_floats(c.heads, 3);
    Halves keys(random_floats(c.cells * c.kv_heads * c.key_size)),
        values(random_floats(c.cells * c.kv_heads * c.value_size));
    std::vector<int32_t> lists(c.slices * c.cells);
    for (size_t n = 0; n < lists.size(); ++n)
        lists[n] = n % c.cells == 5 ? -1 : c.listed ? int(generator() % c.cells) : int(n % c.cells);
    std::vector<float> hidden(c.slices * c.tokens * c.cells);
    for (size_t n = 0; n < hidden.size(); ++n) {  // a whole block is hidden, and the fourth token sees nothing
        const int cell = n % c.cells, token = n / c.cells % c.tokens;
        hidden[n] = cell == 5 || cell / 32 == 1 || token == 3 || generator() % 3 == 0 ? -INFINITY : 0;
    }
    Halves masks(hidden);
    std::vector<float> outputs(c.slices * c.tokens * c.heads * c.value_size, NAN);
    const cpu::Attention attention{
        c.tokens,
        c.heads,
        c.kv_heads,
        c.slices,
        c.cells,
        c.key_size,
        c.value_size,
        0.2f,
        grid_of(queries, c.heads * c.key_size, c.key_size, c.tokens * c.heads * c.key_size),
        grid_of(outputs, c.heads * c.value_size, c.value_size, c.tokens * c.heads * c.value_size),
        grid_of(keys.stored, c.kv_heads * c.key_size, c.key_size, 0),
        grid_of(values.stored, c.kv_heads * c.value_size, c.value_size, 0),
        grid_of(masks.stored, c.cells, 0, c.tokens * c.cells),
        c.listed ? grid_of(lists, 0, 0, c.cells) : cpu::Grid{},
        c.sinks ? sinks.data() : nullptr};
    cpu::AttentionJob job(attention, attend, c.threads);
    run_job(job, c.threads);

    std::vector<double> expected(outputs.size());
    for (int query = 0; query < c.slices * c.tokens * c.heads; ++query) {
        const int head = query % c.heads, token = query / c.heads, kv_head = head / (c.heads / c.kv_heads);
        double total = c.sinks ? std::exp(double(sinks[head])) : 1e-300, *sums = &expected[query * c.value_size];
        for (int cell = 0; cell < c.cells; ++cell) {
            if (hidden[token * c.cells + cell] != 0) continue;
            const int row = lists[token / c.tokens * c.cells + cell] * c.kv_heads + kv_head;
            double score = 0;
            for (int n = 0; n < c.key_size; ++n)
                score += double(queries[query * c.key_size + n]) * keys.values[row * c.key_size + n];
            const double weight = std::exp(0.2 * score);
            total += weight;
            for (int n = 0; n < c.value_size; ++n) sums[n] += weight * values.values[row * c.value_size + n];
        }
        for (int n = 0; n < c.value_size; ++n) sums[n] /= total;
    }
    const double error = relative_error(outputs, expected);
    check(error < 1e-5, "attention, " + std::to_string(c.tokens) + " tokens: error " + std::to_string(error));
}

}  // namespace

void test_attention(cpu::Instructions instructions) {
    const cpu::AttendFunction attend = cpu::vector_ops(instructions).attend;
    for (int tokens = 1; attend && tokens <= 64; ++tokens) {
        check_case({tokens, 2 + tokens % 3 * 2, 2, 1 + tokens % 2, 96, 32, 64, 1, tokens % 4 == 1, tokens % 5 == 0},
                   attend);
    }
    for (const bool sinks : {false, true}) {
        if (attend) check_case({4, 3, 1, 1, 800, 64, 32, 5, true, sinks}, attend);  // divides the cells among threads
    }
}

}  // namespace strata::tests
