#include "cpu/attention.h"

#include <algorithm>
#include <numeric>

#include "tests/support.h"

namespace strata::tests {
namespace {

constexpr float kScale = 0.2f;
constexpr Type kCacheTypes[] = {Type::F16, Type::Q8_0, Type::Q4_0};  // in the order of cpu::CacheType

enum class Mask { Causal, Window, Holes, Chosen, Biased };

struct Case {
    int tokens, heads, kv_heads, slices, cells, key_size, value_size;
    Mask mask;
    int key_type = 0, value_type = 0, threads = 1;
    bool listed = false, sinks = false;
    float cap = 0;
    bool latent = false;  // the values are the keys' first columns, as in MLA
};

// Floats as ggml stores them in a type, and as it reads them back.
struct Stored {
    std::vector<float> values;
    std::vector<uint8_t> bytes;
    const ggml::TypeTraits* traits;

    Stored(std::vector<float> wanted, Type type) : values(std::move(wanted)), traits(ggml::host().type_traits(type)) {
        bytes.resize(bytes_of(values.size()));
        ggml::host().cpu_traits(type)->from_float(values.data(), bytes.data(), values.size());
        traits->to_float(bytes.data(), values.data(), values.size());
    }

    size_t bytes_of(size_t count) const { return count / traits->blck_size * traits->type_size; }
    cpu::Grid grid(size_t first, size_t second, size_t third) {
        return {bytes.data(), {bytes_of(first), bytes_of(second), bytes_of(third)}};
    }
};

template <class Item>
cpu::Grid grid_of(std::vector<Item>& items, size_t first, size_t second, size_t third) {
    return {reinterpret_cast<uint8_t*>(items.data()),
            {first * sizeof(Item), second * sizeof(Item), third * sizeof(Item)}};
}

float mask_value(const Case& c, int token, int cell) {
    const int back = c.cells - c.tokens + token - cell;
    switch (c.mask) {
        case Mask::Causal:
            return back >= 0 ? 0 : -INFINITY;
        case Mask::Window:
            return back >= 0 && back < 300 ? 0 : -INFINITY;
        case Mask::Holes:  // a whole band is hidden, and the fourth token sees nothing
            return cell / 32 == 1 || token == 3 || generator() % 3 == 0 ? -INFINITY : 0;
        case Mask::Chosen:
            return generator() % 4 ? -INFINITY : 0;
        default:
            return back >= 0 ? -0.25f * float(back % 9) : -INFINITY;
    }
}

std::vector<float> draw_masks(const Case& c) {
    std::vector<float> masks(c.slices * c.tokens * c.cells);
    for (size_t n = 0; n < masks.size(); ++n) masks[n] = mask_value(c, n / c.cells % c.tokens, n % c.cells);
    return masks;
}

struct Inputs {
    Case c;
    std::vector<float> queries = random_floats(c.slices * c.tokens * c.heads * c.key_size, 2);
    std::vector<float> sinks = random_floats(c.heads, 3);
    Stored keys{random_floats(c.cells * c.kv_heads * c.key_size), kCacheTypes[c.key_type]};
    Stored values =
        c.latent ? keys : Stored{random_floats(c.cells * c.kv_heads * c.value_size), kCacheTypes[c.value_type]};
    int value_row = c.latent ? c.key_size : c.value_size;
    Stored masks{draw_masks(c), Type::F16};
    std::vector<int32_t> lists = std::vector<int32_t>(c.slices * c.cells);

    explicit Inputs(const Case& given) : c(given) {
        for (size_t n = 0; n < lists.size(); ++n) {
            const bool is_unused = c.mask == Mask::Holes && n % c.cells / 32 == 1;
            lists[n] = is_unused ? -1 : int((c.listed ? generator() : n) % c.cells);
        }
        spoil_unseen_rows();
    }

    // A row of the cache that no token sees may hold anything. Bytes of 0xff are NaN in every type.
    void spoil_unseen_rows() {
        std::vector<bool> is_seen(c.cells);
        for (size_t n = 0; n < masks.values.size(); ++n) {
            const size_t slice = n / c.cells / c.tokens, cell = n % c.cells;
            if (masks.values[n] != -INFINITY) is_seen[lists[slice * c.cells + cell]] = true;
        }
        for (Stored* cache : {&keys, &values}) {
            const size_t row_bytes = cache->bytes.size() / c.cells;
            for (int row = 0; row < c.cells; ++row) {
                if (!is_seen[row]) std::fill_n(&cache->bytes[row * row_bytes], row_bytes, 0xff);
            }
        }
    }

    cpu::Attention attention() {
        return {c.tokens,
                c.heads,
                c.kv_heads,
                c.slices,
                c.cells,
                c.key_size,
                c.value_size,
                cpu::CacheType(c.key_type),
                cpu::CacheType(c.value_type),
                kScale,
                c.cap,
                grid_of(queries, c.heads * c.key_size, c.key_size, c.tokens * c.heads * c.key_size),
                {},
                keys.grid(c.kv_heads * c.key_size, c.key_size, 0),
                values.grid(c.kv_heads * value_row, value_row, 0),
                masks.grid(c.cells, 0, c.tokens * c.cells),
                c.listed ? grid_of(lists, 0, 0, c.cells) : cpu::Grid{},
                c.sinks ? sinks.data() : nullptr};
    }

    std::vector<double> expected() const {
        std::vector<double> outputs(c.slices * c.tokens * c.heads * c.value_size);
        for (int query = 0; query < c.slices * c.tokens * c.heads; ++query) {
            const int head = query % c.heads, token = query / c.heads, kv_head = head / (c.heads / c.kv_heads);
            double total = c.sinks ? std::exp(double(sinks[head])) : 1e-300, *sums = &outputs[query * c.value_size];
            for (int cell = 0; cell < c.cells; ++cell) {
                const float bias = masks.values[token * c.cells + cell];
                if (bias == -INFINITY) continue;
                const int row = lists[token / c.tokens * c.cells + cell] * c.kv_heads + kv_head;
                const float *key = &keys.values[row * c.key_size], *value = &values.values[row * value_row];
                const double score =
                    kScale * std::inner_product(key, key + c.key_size, &queries[query * c.key_size], 0.0);
                const double weight = std::exp((c.cap ? c.cap * std::tanh(score / c.cap) : score) + bias);
                total += weight;
                for (int n = 0; n < c.value_size; ++n) sums[n] += weight * value[n];
            }
            for (int n = 0; n < c.value_size; ++n) sums[n] /= total;
        }
        return outputs;
    }
};

std::vector<float> outputs_of(cpu::Attention attention, const cpu::AttentionKernels& kernels, int threads) {
    const size_t token_floats = attention.heads * attention.value_size;
    std::vector<float> outputs(attention.slices * attention.tokens * token_floats, NAN);
    attention.outputs = grid_of(outputs, token_floats, attention.value_size, attention.tokens * token_floats);
    cpu::AttentionJob job(attention, kernels, threads);
    run_job(job, threads);
    return outputs;
}

// A token of the first slice, alone, with cells that it doesn't see strewn among its own.
std::vector<float> outputs_alone(Inputs& inputs, int token, const cpu::AttentionKernels& kernels, int threads) {
    const Case& c = inputs.c;
    std::vector<float> mask;
    std::vector<int32_t> list;
    for (int cell = 0; cell < c.cells || mask.size() % cpu::kBand;) {
        const bool is_own = cell < c.cells && generator() % 4;
        mask.push_back(is_own ? inputs.masks.values[token * c.cells + cell] : -INFINITY);
        list.push_back(is_own ? inputs.lists[cell++] : -1);
    }
    Stored stored(mask, Type::F16);
    cpu::Attention alone = inputs.attention();
    alone.tokens = alone.slices = 1;
    alone.cells = int(mask.size());
    alone.queries.data += token * alone.queries.strides[0];
    alone.masks = stored.grid(0, 0, 0);
    alone.cell_lists = grid_of(list, 0, 0, 0);
    return outputs_of(alone, kernels, threads);
}

void check_case(const Case& c, const cpu::AttentionKernels& kernels) {
    const std::string name = "attention, " + std::to_string(c.tokens) + " tokens, " + std::to_string(c.cells) +
                             " cells, " + name_of(kCacheTypes[c.key_type]) + ", mask " + std::to_string(int(c.mask));
    Inputs inputs(c);
    const std::vector<float> outputs = outputs_of(inputs.attention(), kernels, c.threads);
    const double error = relative_error(outputs, inputs.expected());
    check(error < 1e-5, name + ": error " + std::to_string(error));
    for (const int token : {c.tokens / 2, c.tokens - 1}) {
        const std::vector<float> alone = outputs_alone(inputs, token, kernels, token % 2 ? 1 : 3);
        check(std::equal(alone.begin(), alone.end(), outputs.begin() + token * alone.size()),
              name + ": a token is the same alone and elsewhere");
    }
    const cpu::AttentionKernels& narrow = *cpu::vector_ops(cpu::Instructions::Avx2).attention;
    if (&kernels != &narrow) check(outputs == outputs_of(inputs.attention(), narrow, 1), name + " is as with AVX2");
}

}  // namespace

void test_attention(const cpu::AttentionKernels& kernels) {
    for (int tokens = 1; tokens <= 30; ++tokens) {  // every count of queries that fills the registers, or leaves some
        check_case({tokens, 2 + tokens / 15 * 2, 2, 1 + tokens % 2, 96, 32, 64, Mask::Holes, tokens % 3, tokens / 3 % 3,
                    1, tokens % 4 == 1, tokens % 5 == 0},
                   kernels);
    }
    for (int type = 0; type < 3; ++type) {
        for (const Mask mask : {Mask::Causal, Mask::Window, Mask::Holes, Mask::Chosen, Mask::Biased}) {
            const int tokens = int(mask) % 3 == type ? 104 : 1 + type;
            check_case({tokens, 2, 1 + int(mask) % 2, 1, 608, 32, 32, mask, type, type, 1 + type}, kernels);
        }
        check_case({1, 16, 8, 2, 544, 64, 64, Mask::Causal, type, type, 2, true, true}, kernels);
        check_case({3, 24, 2, 1, 1120, 256, 256, Mask::Chosen, type, type, 3}, kernels);
        check_case({9, 4, 2, 1, 320, 96, 96, Mask::Window, type, type, 2, false, false, type ? 50.0f : 2.0f}, kernels);
        check_case({2, 20, 1, 1, 288, 576, 512, Mask::Causal, type, type, 2, true, false, 0, true}, kernels);
    }
    check_case({100, 2, 1, 1, 2048, 32, 32, Mask::Window, 0, 0, 1}, kernels);   // deep enough for the larger tiles
    check_case({1, 256, 1, 2, 1312, 32, 512, Mask::Causal, 0, 0, 2}, kernels);  // its parts take more than one wave
    check_case({5, 21, 7, 3, 1056, 32, 32, Mask::Holes, 1, 2, 64}, kernels);    // more threads than tasks
}

}  // namespace strata::tests
