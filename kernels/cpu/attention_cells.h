// Which cells a token sees, and which tokens see nearly the same ones.
#pragma once

#include <algorithm>

#include "cpu/attention_tile.h"
#include "cpu/job.h"

#ifdef _MSC_VER
#include <intrin.h>
#endif

namespace strata::cpu {

inline int count_bits(uint32_t bits) {
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return int(((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24);
}

inline int lowest_bit(uint32_t bits) {
#ifdef _MSC_VER
    unsigned long place;
    _BitScanForward(&place, bits);
    return int(place);
#else
    return __builtin_ctz(bits);
#endif
}

// The cells that one token sees. Its first 256 are its part 0, and so on, wherever in the cache they lie.
struct SeenCells {
    uint32_t* bits;  // one for each cell
    int* bounds;     // part p lies from cell bounds[p] up to bounds[p + 1]
    int count;
    bool has_biases;  // its mask does more than hide cells

    bool sees(int cell) const { return (bits[cell / kBand] >> (cell % kBand)) & 1; }
    int parts() const { return divide_up(count, kPartCells); }
    int count_in(int part) const { return std::min(kPartCells, count - part * kPartCells); }
    bool is_gapless(int part) const { return bounds[part + 1] - bounds[part] == count_in(part); }

    // Fills in `bounds` and `count` from the bits.
    void divide(int words) {
        int seen = 0, end = 0;
        for (int word = 0; word < words; ++word) {
            uint32_t rest = bits[word];
            if (!rest) continue;
            const int part = divide_up(seen, kPartCells);      // the next to start
            const int before_part = part * kPartCells - seen;  // how many more cells come before it
            const int here = count_bits(rest);
            if (before_part < here) {
                for (int skipped = 0; skipped < before_part; ++skipped) rest &= rest - 1;
                bounds[part] = word * kBand + lowest_bit(rest);
            }
            seen += here;
            end = (word + 1) * kBand;
        }
        while (end && !sees(end - 1)) --end;
        count = seen;
        bounds[parts()] = end;
    }

    // One of the words that a part reaches into, without the bits of other parts.
    uint32_t bits_in(int part, int word) const {
        const int below = std::max(0, bounds[part] - word * kBand);
        const int above = std::max(0, (word + 1) * kBand - bounds[part + 1]);
        return bits[word] & ~0u << below & ~0u >> above;
    }
};

// The cells of a tile: all that any of its tokens sees in one part.
class CellUnion {
public:
    // `bits` is scratch, with room for one for each cell.
    explicit CellUnion(uint32_t* bits) : bits_(bits) {}

    // False, with nothing added, if the tokens would then compute too many cells that they don't see.
    bool add(const SeenCells& token, int part) {
        const int first_cell = token.bounds[part], end_cell = token.bounds[part + 1];
        if (first_cell >= gapless_first_ && end_cell <= gapless_end_) return true;
        const int first = first_cell / kBand, end = divide_up(end_cell, kBand);
        cover(first, end);
        int added = 0;
        for (int word = first; word < end; ++word) {
            if (const uint32_t fresh = token.bits_in(part, word) & ~bits_[word]) added += count_bits(fresh);
        }
        const int most_seen = std::max(most_seen_, token.count_in(part));
        if (count_ + added > most_seen + kSpareCells) return false;
        for (int word = first; added && word < end; ++word) bits_[word] |= token.bits_in(part, word);
        count_ += added;
        most_seen_ = most_seen;
        if (token.is_gapless(part)) {
            gapless_first_ = first_cell;
            gapless_end_ = end_cell;
        }
        return true;
    }

    // `rows` says where each cell is in the cache, or is null if each is at its own number.
    void list(const int32_t* rows, AttentionTile& tile) const {
        int count = 0;
        for (int word = first_; word < end_; ++word) {
            for (uint32_t rest = bits_[word]; rest; rest &= rest - 1, ++count) {
                const int cell = word * kBand + lowest_bit(rest);
                tile.cell[count] = cell;
                tile.row[count] = rows ? rows[cell] : cell;
            }
        }
        for (; count % kBand; ++count) {
            tile.cell[count] = -1;
            tile.row[count] = tile.row[0];  // an unused row might hold a NaN, which even a weight of 0 would spread
        }
        tile.cells = count;
    }

private:
    // Only the words from `first_` up to `end_` mean anything.
    void cover(int first, int end) {
        if (count_ == 0) first_ = end_ = first;
        while (first_ > first) bits_[--first_] = 0;
        while (end_ < end) bits_[end_++] = 0;
    }

    uint32_t* bits_;
    int first_ = 0, end_ = 0, count_ = 0, most_seen_ = 0;
    int gapless_first_ = 0, gapless_end_ = 0;  // a run of cells that are all in it, as a prompt's mostly are
};

}  // namespace strata::cpu
