// The lookup tables of the IQ and MXFP4 types, read back from ggml's dequantizers so that they can't drift from them.
#pragma once

#include <cstdint>

namespace strata::cpu {

// A grid's entry has 8 weights of 3 levels, or 4 weights of 8 levels. Either way, their numbers fit in 16 bits.
template <int Entries>
struct Grid {
    // Each entry comes after three words of zeros, and the last has three more after it. So 64 bits that are read
    // around an entry have it alone, in whichever word the reader wants it.
    alignas(64) uint16_t words[4 * Entries + 3];
    alignas(64) uint8_t planes[2][Entries];  // the same entries' low bytes, and their high bytes
    uint8_t codes[16];                       // of each level, and then of each again for a weight whose flag is set
};

struct Codebooks {
    Grid<2048> iq1;  // the flag lowers a value by 1/8, which is otherwise raised by as much. In the rest it is a sign.
    Grid<256> iq2_xxs;
    Grid<512> iq2_xs;
    Grid<1024> iq2_s;
    Grid<256> iq3_xxs;
    Grid<512> iq3_s;
    uint8_t iq4[16];    // signed
    uint8_t mxfp4[16];  // twice the value, plus 12
};

void read_codebooks(Codebooks& books);

}  // namespace strata::cpu
