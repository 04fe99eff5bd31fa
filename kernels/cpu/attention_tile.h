// What an attention kernel is given: a few tokens' queries, and one part of the cells that each of them sees.
//
// A query is one head of one token. Queries, scores and sums are all stored in bands: a band has 32 floats of each
// query, one query after another.
#pragma once

#include <cstddef>
#include <cstdint>

namespace strata::cpu {

constexpr int kBand = 32;        // the cells of a mask, and both head sizes, must be multiples of this
constexpr int kPartCells = 256;  // the most that one token sees in a part
constexpr int kSpareCells = 64;  // how many more a tile may hold for its other tokens
constexpr int kTileCells = kPartCells + kSpareCells;
constexpr int kMostTileTokens = 96;
constexpr int kMostLanes = 16;

constexpr uint16_t kHidden = 0xfc00;  // minus infinity, as a half float
constexpr float kLog2E = 1.44269504f;

// Scores are logarithms to base 2. The best of a part weighs this much, so that its weights add up within 32 bits.
constexpr float kFullWeight = 1 << 23;
// A score this far below the best weighs nothing. Its products would be denormal, and slow.
constexpr float kNegligible = -90;
constexpr float kNegligibleWeight = kFullWeight * 0x1p-90f;

enum class CacheType { F16, Q8_0, Q4_0 };

// The keys or the values of a tile's KV heads. Strides are in bytes.
struct CacheRows {
    CacheType type;
    int size;
    const uint8_t* data;
    size_t row_stride, head_stride;
};

struct TileToken {
    const uint16_t* mask;      // half floats to add to the scores
    int first_cell, end_cell;  // whatever the mask says, it sees none outside these
    bool is_plain;             // the mask is 0 for all of these
};

struct AttentionTile {
    int heads, tokens, group;  // each KV head has `group` queries of each token
    TileToken token[kMostTileTokens];
    int cells;                 // a multiple of kBand
    int32_t cell[kTileCells];  // places in the masks, ascending, and then -1
    int32_t row[kTileCells];   // where each is in the cache
    CacheRows keys, values;
    float cap;             // if not 0, a score is cap * tanh(product * ln(2) / 2), and not the product itself
    size_t band_stride;    // floats from one band to the next, in `queries`, `sums` and `scores`
    size_t result_stride;  // floats from one head to the next, in `sums`, `peaks` and `totals`
    const float* queries;  // by head and band
    float* sums;           // out: each query's weighted sum of values
    float* peaks;          // out: each query's best score
    float* totals;         // out: each query's sum of weights
    float* scores;         // scratch: kTileCells / kBand bands for each head
    float* lanes;          // scratch: kMostLanes floats for each query of each head
};

struct AttentionKernels {
    // Sets the bit of each cell that isn't hidden. Returns whether the mask adds anything to those cells' scores.
    bool (*find_seen)(const uint16_t* mask, int cells, uint32_t* bits);
    void (*attend)(const AttentionTile&);
};

}  // namespace strata::cpu
