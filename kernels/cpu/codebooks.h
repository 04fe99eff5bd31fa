// The lookup tables of the IQ and MXFP4 types, read back from ggml's dequantizers so that they can't drift from them.
#pragma once

#include <cstdint>

namespace strata::cpu {

// A grid entry is the magnitudes of 8 consecutive weights (4 for IQ3), in the integer units of the type's scale.
struct alignas(8) Codebooks {
    uint8_t iq1[2048][8];  // 8 * (value + 1), where a value is -1, 0 or 1
    uint8_t iq2_xxs[256][8];
    uint8_t iq2_xs[512][8];
    uint8_t iq2_s[1024][8];
    uint8_t iq3_xxs[256][4];
    uint8_t iq3_s[512][4];
    uint8_t iq4[16];    // signed
    uint8_t mxfp4[16];  // twice the value, plus 12
};

void read_codebooks(Codebooks& books);

}  // namespace strata::cpu
