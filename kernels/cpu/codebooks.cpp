#include "cpu/codebooks.h"

#include <cmath>
#include <initializer_list>
#include <set>
#include <vector>

#include "ggml/host.h"

namespace strata::cpu {
namespace {

using ggml::Type;

struct Byte {
    int position;
    int value;
};

constexpr Byte kUnitScale{1, 0x3c};  // 1.0 as the half float that most blocks start with

// Where each column's level goes in an entry, to suit grid_formats.h.
const std::vector<int> kShiftsOfEight{8, 10, 0, 2, 12, 14, 4, 6}, kShiftsOfFour{12, 8, 4, 0};

// Dequantizes a block that is zero but for `bytes`, and gives its first eight values times `factor`.
std::vector<int> probe(Type type, std::initializer_list<Byte> bytes, float factor) {
    alignas(8) uint8_t block[256] = {};
    float values[256];
    for (const Byte& byte : bytes) block[byte.position] = uint8_t(byte.value);
    const ggml::TypeTraits& traits = *ggml::host().type_traits(type);
    traits.to_float(block, values, traits.blck_size);
    std::vector<int> first(8);
    for (int index = 0; index < 8; ++index) first[index] = int(std::lround(values[index] * factor));
    return first;
}

// `values_of(low, high)` probes the entry whose index has those bytes, and `flagged(value)` is what a flag makes of one
// of its values. A code is a value plus the largest.
template <int Entries, class Values, class Flagged>
void read_grid(Grid<Entries>& grid, const std::vector<int>& shifts, Values values_of, Flagged flagged) {
    std::vector<std::vector<int>> entries;
    std::set<int> levels;
    for (int index = 0; index < Entries; ++index) {
        const std::vector<int>& values = entries.emplace_back(values_of(index & 255, index >> 8));
        levels.insert(values.begin(), values.begin() + shifts.size());
    }
    const auto number = [&levels](int value) { return int(std::distance(levels.begin(), levels.find(value))); };
    for (int index = 0; index < Entries; ++index) {
        int word = 0;
        for (size_t column = 0; column < shifts.size(); ++column)
            word |= number(entries[index][column]) << shifts[column];
        grid.words[4 * index + 3] = uint16_t(word);
        grid.planes[0][index] = uint8_t(word);
        grid.planes[1][index] = uint8_t(word >> 8);
    }
    const int zero = *levels.rbegin(), flag = 32 / int(shifts.size());
    for (const int value : levels) {
        grid.codes[number(value)] = uint8_t(zero + value);
        grid.codes[number(value) + flag] = uint8_t(zero + flagged(value));
    }
}

// For the types whose first index has its low byte after the scale, and any more bits at `high_position`.
template <int Entries>
void read_signed_grid(Grid<Entries>& grid, const std::vector<int>& shifts, Type type, int high_position, float factor) {
    const auto values_of = [=](int low, int high) {
        return probe(type, {kUnitScale, {2, low}, {high_position, high}}, factor);
    };
    read_grid(grid, shifts, values_of, [](int value) { return -value; });
}

}  // namespace

void read_codebooks(Codebooks& books) {
    // IQ1_M keeps its scale in the top nibbles of its last four words.
    const auto iq1_values = [](int low, int high) {
        return probe(Type::IQ1_M, {{0, low}, {32, high}, {53, 0xc0}, {55, 0x30}}, 8);
    };
    read_grid(books.iq1, kShiftsOfEight, iq1_values, [](int value) { return value - 2; });
    read_signed_grid(books.iq2_xxs, kShiftsOfEight, Type::IQ2_XXS, 3, 8);
    read_signed_grid(books.iq2_xs, kShiftsOfEight, Type::IQ2_XS, 3, 8);
    read_signed_grid(books.iq2_s, kShiftsOfEight, Type::IQ2_S, 66, 8);
    read_signed_grid(books.iq3_xxs, kShiftsOfFour, Type::IQ3_XXS, 3, 4);
    read_signed_grid(books.iq3_s, kShiftsOfFour, Type::IQ3_S, 66, 1);
    for (int index = 0; index < 16; ++index) {
        books.iq4[index] = uint8_t(probe(Type::IQ4_NL, {kUnitScale, {2, index}}, 1)[0]);
        books.mxfp4[index] = uint8_t(probe(Type::MXFP4, {{0, 127}, {1, index}}, 2)[0] + 12);
    }
}

}  // namespace strata::cpu
