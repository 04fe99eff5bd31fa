#include "cpu/codebooks.h"

#include <cmath>
#include <initializer_list>

#include "ggml/host.h"

namespace strata::cpu {
namespace {

using ggml::Type;

struct Byte {
    int position;
    int value;
};

constexpr Byte kUnitScale{1, 0x3c};  // 1.0 as the half float that most blocks start with

// Dequantizes a block that is zero but for `bytes`, and keeps its first values as value * factor + shift.
void probe(Type type, std::initializer_list<Byte> bytes, uint8_t* entry, int count, float factor, float shift = 0) {
    alignas(8) uint8_t block[256] = {};
    float values[256];
    for (const Byte& byte : bytes) block[byte.position] = uint8_t(byte.value);
    const ggml::TypeTraits& traits = *ggml::host().type_traits(type);
    traits.to_float(block, values, traits.blck_size);
    for (int index = 0; index < count; ++index) entry[index] = uint8_t(std::lround(values[index] * factor + shift));
}

}  // namespace

void read_codebooks(Codebooks& books) {
    for (int index = 0; index < 2048; ++index) {
        const Byte low{2, index & 255};
        const int high = index >> 8;
        // IQ1_M keeps its scale in the top nibbles of its last four words, and adds 1/8 to each value.
        probe(Type::IQ1_M, {{0, low.value}, {32, high}, {53, 0xc0}, {55, 0x30}}, books.iq1[index], 8, 8, 7);
        if (index < 1024) probe(Type::IQ2_S, {kUnitScale, low, {66, high}}, books.iq2_s[index], 8, 8);
        if (index < 512) {
            probe(Type::IQ2_XS, {kUnitScale, low, {3, high}}, books.iq2_xs[index], 8, 8);
            probe(Type::IQ3_S, {kUnitScale, low, {66, high}}, books.iq3_s[index], 4, 1);
        }
        if (index < 256) {
            probe(Type::IQ2_XXS, {kUnitScale, low}, books.iq2_xxs[index], 8, 8);
            probe(Type::IQ3_XXS, {kUnitScale, low}, books.iq3_xxs[index], 4, 4);
        }
        if (index < 16) {
            probe(Type::IQ4_NL, {kUnitScale, low}, &books.iq4[index], 1, 1);
            probe(Type::MXFP4, {{0, 127}, {1, index}}, &books.mxfp4[index], 1, 2, 12);
        }
    }
}

}  // namespace strata::cpu
