// Weight types on the GPU. A type is one function, which gives run `n` of a row: its columns 8n to 8n + 7.
// cpu/x86/formats.h and grid_formats.h describe the blocks.
#pragma once

#include "cpu/codebooks.h"
#include "cuda/launch.cuh"
#include "ggml/abi.h"

namespace strata::cuda {

using cpu::Codebooks;

struct Run {
    float weights[8];
};

template <class Value>
STRATA_ANYWHERE Run make_run(Value value) {
    Run run;
    for (int column = 0; column < 8; ++column) run.weights[column] = value(column);
    return run;
}

STRATA_ANYWHERE float half_at(const uint8_t* bytes) { return half_value(word_at(bytes)); }
STRATA_ANYWHERE uint32_t two_words_at(const uint8_t* bytes) { return word_at(bytes) | word_at(bytes + 2) << 16; }

// A grid's entry is one load. For IQ3 it has four magnitudes, and a run is two entries.
STRATA_ANYWHERE Run signed_run(const uint8_t* low, const uint8_t* high, uint32_t signs, float scale) {
    const uint32_t halves[2] = {*reinterpret_cast<const uint32_t*>(low), *reinterpret_cast<const uint32_t*>(high)};
    return make_run([&](int c) { return (signs >> c & 1 ? -scale : scale) * float(halves[c / 4] >> c % 4 * 8 & 255); });
}

STRATA_ANYWHERE uint32_t with_parity(uint32_t seven) { return (seven & 127) | (count_bits(seven & 127) & 1) << 7; }
STRATA_ANYWHERE float odd(uint32_t field) { return float(2 * field + 1); }

STRATA_ANYWHERE Run q2_0(const uint8_t* row, int n, const Codebooks&) {
    const uint8_t* block = row + n / 8 * 18;
    const float scale = half_at(block);
    const uint32_t codes = word_at(block + 2 + n % 8 * 2);
    return make_run([&](int c) { return scale * float(int(codes >> 2 * c & 3) - 1); });
}

STRATA_ANYWHERE Run q8_0(const uint8_t* row, int n, const Codebooks&) {
    const uint8_t *block = row + n / 4 * 34, *codes = block + 2 + n % 4 * 8;
    const float scale = half_at(block);
    return make_run([&](int c) { return scale * float(int8_t(word_at(codes + c / 2 * 2) >> c % 2 * 8)); });
}

// Q4_K, or Q5_K if there are fifth bits.
STRATA_ANYWHERE Run affine_run(const uint8_t* block, const uint8_t* nibbles, const uint8_t* fifths, int n) {
    const int group = n / 4, first = n % 4 * 8;
    const auto field = [&](int which) {
        const uint8_t* fields = block + 4 + 4 * which;
        if (group < 4) return fields[group] & 63;
        return (block[8 + group] >> 4 * which & 15) | (fields[group - 4] >> 6) << 4;
    };
    const float scale = half_at(block) * float(field(0)), offset = half_at(block + 2) * float(field(1));
    return make_run([&](int c) {
        const int low = nibbles[group / 2 * 32 + first + c] >> group % 2 * 4 & 15;
        return scale * float(low | (fifths ? (fifths[first + c] >> group & 1) << 4 : 0)) - offset;
    });
}

STRATA_ANYWHERE Run q4_k(const uint8_t* row, int n, const Codebooks&) {
    const uint8_t* block = row + n / 32 * 144;
    return affine_run(block, block + 16, nullptr, n % 32);
}

STRATA_ANYWHERE Run q5_k(const uint8_t* row, int n, const Codebooks&) {
    const uint8_t* block = row + n / 32 * 176;
    return affine_run(block, block + 48, block + 16, n % 32);
}

STRATA_ANYWHERE Run q6_k(const uint8_t* row, int n, const Codebooks&) {
    const uint8_t* block = row + n / 32 * 210;
    const int half = n / 16 % 2, group = n / 4 % 4, first = n % 4 * 8;
    const float scale = half_at(block + 208) * float(int8_t(block[192 + n % 32 / 2]));
    return make_run([&](int c) {
        const int low = block[64 * half + group % 2 * 32 + first + c] >> group / 2 * 4 & 15;
        return scale * float((low | (block[128 + 32 * half + first + c] >> 2 * group & 3) << 4) - 32);
    });
}

STRATA_ANYWHERE Run table_run(const uint8_t* nibbles, int n, float scale, const Codebooks& books) {
    return make_run(
        [&](int c) { return scale * float(int8_t(books.iq4[nibbles[n % 2 * 8 + c] >> n / 2 % 2 * 4 & 15])); });
}

STRATA_ANYWHERE Run iq4_nl(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t* block = row + n / 4 * 18;
    return table_run(block + 2, n, half_at(block), books);
}

STRATA_ANYWHERE Run iq4_xs(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t* block = row + n / 32 * 136;
    const int group = n / 4 % 8;
    const int scale = (block[4 + group / 2] >> group % 2 * 4 & 15) | int(word_at(block + 2) >> 2 * group & 3) << 4;
    return table_run(block + 8 + 16 * group, n, half_at(block) * float(scale - 32), books);
}

STRATA_ANYWHERE Run iq2_xxs(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t *block = row + n / 32 * 66, *group = block + 2 + n / 4 % 8 * 8, *entry = books.iq2_xxs[group[n % 4]];
    const uint32_t word = two_words_at(group + 4);
    return signed_run(entry, entry + 4, with_parity(word >> n % 4 * 7), half_at(block) * odd(word >> 28) / 8);
}

STRATA_ANYWHERE Run iq2_xs(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t* block = row + n / 32 * 74;
    const uint32_t word = word_at(block + 2 + n % 32 * 2), scale = block[66 + n / 4 % 8] >> n / 2 % 2 * 4 & 15;
    const uint8_t* entry = books.iq2_xs[word & 511];
    return signed_run(entry, entry + 4, with_parity(word >> 9), half_at(block) * odd(scale) / 8);
}

STRATA_ANYWHERE Run iq2_s(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t* block = row + n / 32 * 82;
    const uint8_t* entry = books.iq2_s[block[2 + n % 32] | (block[66 + n / 4 % 8] >> n % 4 * 2 & 3) << 8];
    const uint32_t scale = block[74 + n / 4 % 8] >> n / 2 % 2 * 4 & 15;
    return signed_run(entry, entry + 4, block[34 + n % 32], half_at(block) * odd(scale) / 8);
}

STRATA_ANYWHERE Run iq3_xxs(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t *block = row + n / 32 * 98, *indices = block + 2 + n % 32 * 2;
    const uint32_t word = two_words_at(block + 66 + n / 4 % 8 * 4);
    return signed_run(books.iq3_xxs[indices[0]], books.iq3_xxs[indices[1]], with_parity(word >> n % 4 * 7),
                      half_at(block) * odd(word >> 28) / 4);
}

STRATA_ANYWHERE Run iq3_s(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t *block = row + n / 32 * 110, *indices = block + 2 + n % 32 * 2;
    const uint32_t high = block[66 + n / 4 % 8] >> n % 4 * 2, scale = block[106 + n / 8 % 4] >> n / 4 % 2 * 4 & 15;
    return signed_run(books.iq3_s[indices[0] | (high & 1) << 8], books.iq3_s[indices[1] | (high & 2) << 7],
                      block[74 + n % 32], half_at(block) * odd(scale));
}

STRATA_ANYWHERE Run iq1_m(const uint8_t* row, int n, const Codebooks& books) {
    const uint8_t* block = row + n / 32 * 56;
    uint32_t half = 0;
    for (int word = 0; word < 4; ++word) half |= word_at(block + 48 + 2 * word) >> 12 << 4 * word;
    const float scale = half_value(half) * odd(word_at(block + 48 + n / 8 % 4 * 2) >> n / 2 % 4 * 3 & 7) / 8;
    const uint32_t nibble = block[32 + n % 32 / 2] >> n % 2 * 4;
    const uint8_t* entry = books.iq1[block[n % 32] | (nibble & 7) << 8];
    return make_run([&](int c) { return scale * float(entry[c] - (nibble & 8 ? 9 : 7)); });
}

// Each with its function, and the columns and bytes of its block.
#define STRATA_GPU_TYPES(each)                                                                              \
    each(Q2_0, q2_0, 64, 18) each(Q8_0, q8_0, 32, 34) each(Q4_K, q4_k, 256, 144) each(Q5_K, q5_k, 256, 176) \
        each(Q6_K, q6_k, 256, 210) each(IQ4_NL, iq4_nl, 32, 18) each(IQ4_XS, iq4_xs, 256, 136)              \
            each(IQ2_XXS, iq2_xxs, 256, 66) each(IQ2_XS, iq2_xs, 256, 74) each(IQ2_S, iq2_s, 256, 82)       \
                each(IQ3_XXS, iq3_xxs, 256, 98) each(IQ3_S, iq3_s, 256, 110) each(IQ1_M, iq1_m, 256, 56)

}  // namespace strata::cuda
