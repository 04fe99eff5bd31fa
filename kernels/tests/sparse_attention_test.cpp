#include <algorithm>
#include <numeric>

#include "cpu/indexer.h"
#include "cpu/top_k.h"
#include "tests/support.h"

namespace strata::tests {
namespace {

void check_indexer(cpu::Instructions instructions, Type type, int tokens, int heads) {
    constexpr int kKeys = 229, kSize = 64;
    RandomWeights keys(type, instructions, kKeys, kSize);
    if (!keys.view.kernel->native) return;
    std::vector<float> queries = random_floats(tokens * heads * kSize), weights = random_floats(tokens * heads);
    std::vector<uint16_t> masks(tokens * kKeys);
    for (uint16_t& mask : masks) mask = generator() % 4 ? 0 : cpu::kHidden;
    std::fill_n(keys.bytes.begin(), keys.view.row_bytes, 0xff);  // the first key is NaN, and no token sees it
    for (int token = 0; token < tokens; ++token) masks[token * kKeys] = cpu::kHidden;
    std::vector<float> scores(masks.size(), NAN);
    cpu::IndexerJob job({tokens,
                         heads,
                         keys.view,
                         {queries.data(), heads * kSize * sizeof(float), kSize * sizeof(float)},
                         {weights.data(), heads * sizeof(float)},
                         {masks.data(), kKeys * sizeof(uint16_t)},
                         {scores.data(), kKeys * sizeof(float)},
                         ggml::host().type_traits(Type::F16)->to_float});
    run_job(job, 2);

    std::vector<double> expected(scores.size());
    for (size_t n = 0; n < scores.size(); ++n) {
        if (masks[n]) scores[n] = scores[n] == -INFINITY ? 0 : NAN;
        for (size_t query = n / kKeys * heads; !masks[n] && query < (n / kKeys + 1) * heads; ++query) {
            expected[n] += weights[query] * std::max(0.0, keys.dot(0, n % kKeys, &queries[query * kSize]));
        }
    }
    check(relative_error(scores, expected) < 1e-5, "the indexer's scores for " + std::to_string(tokens) + " tokens");
}

// Like an indexer's, many of the values are zero or hidden.
void check_top_k(int count, int wanted) {
    constexpr int kRows = 3;
    std::vector<float> values = random_floats(kRows * count);
    for (float& value : values) {
        const float choices[] = {value, value, value, std::round(value), 0, -INFINITY};
        value = choices[generator() % 6];
    }
    std::vector<int32_t> places(kRows * wanted), order(count);
    cpu::TopKJob job({kRows, count, wanted, values.data(), places.data()});
    run_job(job, 2);
    for (int row = 0; row < kRows; ++row) {
        const float* own = &values[row * count];
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(), [own](int one, int other) { return own[one] > own[other]; });
        std::sort(order.begin(), order.begin() + wanted);
        check(std::equal(order.begin(), order.begin() + wanted, &places[row * wanted]),
              "the highest " + std::to_string(wanted) + " of " + std::to_string(count));
    }
}

}  // namespace

void test_sparse_attention(cpu::Instructions instructions) {
    for (const Type type : {Type::F32, Type::F16}) {
        for (const auto& [tokens, heads] : {std::pair{1, 4}, {53, 4}, {2, 200}}) {
            check_indexer(instructions, type, tokens, heads);
        }
    }
    for (const int count : {1, 7, 1000}) {
        for (const int wanted : {1, count / 2 + 1, count - count / 10, count}) check_top_k(count, wanted);
    }
}

}  // namespace strata::tests
