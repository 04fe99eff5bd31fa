// Attention over one tile, as two matrix products with a softmax between them.
#pragma once

#include "cpu/x86/attention_product.h"

namespace strata::cpu::STRATA_ISA::lanes {

constexpr float kNoScore = -3e38f;

// What a token's mask says of 32 cells. `gathered` has room for them, in case they are not in it as they are.
STRATA_INLINE const uint16_t* mask_of(const TileToken& token, const int32_t* cells, uint16_t* gathered) {
    const int first = cells[0], last = cells[kBand - 1];
    if (last - first == kBand - 1 && first >= token.first_cell && last < token.end_cell) return token.mask + first;
    for (int n = 0; n < kBand; ++n) {
        gathered[n] = cells[n] >= token.first_cell && cells[n] < token.end_cell ? token.mask[cells[n]] : kHidden;
    }
    return gathered;
}

// tanh(y) = (e - 1) / (e + 1), where e = exp(2y).
STRATA_INLINE void cap_scores(float* scores, int queries, float cap) {
    const Floats one = repeat(1);
    for (; queries; --queries, scores += kBand) {
        Floats powers[kBandVectors];
        STRATA_UNROLL
        for (int n = 0; n < kBandVectors; ++n) {  // this far out, tanh is 1 or -1
            powers[n] = maximum(repeat(-60), minimum(repeat(60), load(scores + n * kLanes)));
        }
        raise_two(powers, 1, 0);
        STRATA_UNROLL
        for (int n = 0; n < kBandVectors; ++n) {
            store(scores + n * kLanes, times(divide(subtract(powers[n], one), add(powers[n], one)), repeat(cap)));
        }
    }
}

// Multiplies the squares of the keys, or of the values, by band and head.
class SquareReader {
public:
    // `rows` has a pointer for each of the tile's cells, and then for the 32 that are read after them.
    SquareReader(const SquareKernel* kernels, const CacheRows& cache, int heads, const uint8_t* const* rows)
        : kernel_(kernels[int(cache.type)]),
          squares_(cache.size / kBand),
          head_stride_(cache.head_stride),
          rows_(rows) {
        while (1 << shift_ < kBand && heads * squares_ % (2 << shift_) == 0) ++shift_;
    }

    int squares() const { return squares_; }

    void multiply(int band, int head, int square, const BandProduct& product) const {
        const uint8_t* const* rows = rows_ + band * kBand;
        const size_t offset = head * head_stride_ + square * kernel_.block_bytes;
        const int in_run = (head * squares_ + square) & ((1 << shift_) - 1);
        const Ahead ahead{rows + kBand + in_run * (kBand >> shift_), offset - in_run * kernel_.block_bytes, shift_,
                          kernel_.block_bytes};
        kernel_.multiply({rows, offset}, ahead, product);
    }

private:
    SquareKernel kernel_;
    int squares_;
    unsigned shift_ = 0;
    size_t head_stride_;
    const uint8_t* const* rows_;
};

class TileWork {
public:
    explicit TileWork(const AttentionTile& tile)
        : tile_(tile), queries_(tile.tokens * tile.group), bands_(tile.cells / kBand) {
        const int cells = tile.cells;
        for (int n = 0; n < cells; ++n) {
            rows_[n] = tile.keys.data + size_t(tile.row[n]) * tile.keys.row_stride;
            rows_[cells + n] = tile.values.data + size_t(tile.row[n]) * tile.values.row_stride;
        }
        for (int n = 2 * cells; n < 2 * cells + kBand; ++n) rows_[n] = rows_[n - kBand];
    }

    void run() const {
        const SquareReader keys(kKeyKernels, tile_.keys, tile_.heads, rows_);
        const SquareReader values(kValueKernels, tile_.values, tile_.heads, rows_ + tile_.cells);
        fill_lanes(kNoScore);
        for (int band = 0; band < bands_; ++band) {
            for (int head = 0; head < tile_.heads; ++head) score(keys, head, band);
            mask(band);
            for (int head = 0; head < tile_.heads; ++head) raise_peaks(head, band);
        }
        find_peaks();
        fill_lanes(0);
        for (int band = 0; band < bands_; ++band) {
            for (int head = 0; head < tile_.heads; ++head) {
                weigh(head, band);
                add_values(values, head, band);
            }
        }
        find_totals();
    }

private:
    float* scores_of(int head, int band) const {
        return tile_.scores + (band * tile_.heads + head) * tile_.band_stride;
    }

    // A vector for each query: first its best scores, and then the sums of its weights.
    float* lanes_of(int head) const { return tile_.lanes + head * queries_ * kLanes; }

    void fill_lanes(float value) const {
        float* lanes = tile_.lanes;
        for (int left = tile_.heads * queries_; left; --left, lanes += kLanes) store(lanes, repeat(value));
    }

    void score(const SquareReader& keys, int head, int band) const {
        const float* queries = tile_.queries + head * keys.squares() * tile_.band_stride;
        for (int n = 0; n < keys.squares(); ++n, queries += tile_.band_stride) {
            keys.multiply(band, head, n, {queries_, queries, scores_of(head, band), n == 0});
        }
        if (tile_.cap != 0) cap_scores(scores_of(head, band), queries_, tile_.cap);
    }

    // Adds the mask to a token's scores in every head.
    void mask_token(int token, int band) const {
        uint16_t gathered[kBand];
        const uint16_t* halves = mask_of(tile_.token[token], tile_.cell + band * kBand, gathered);
        Floats biases[kBandVectors];
        STRATA_UNROLL
        for (int n = 0; n < kBandVectors; ++n) biases[n] = from_halves(halves + n * kLanes);
        for (int head = 0; head < tile_.heads; ++head) {
            float* scores = scores_of(head, band) + token * tile_.group * kBand;
            for (int left = tile_.group; left; --left, scores += kBand) {
                STRATA_UNROLL
                for (int n = 0; n < kBandVectors; ++n) {
                    store(scores + n * kLanes, times_plus(biases[n], repeat(kLog2E), load(scores + n * kLanes)));
                }
            }
        }
    }

    void mask(int band) const {
        const int first = tile_.cell[band * kBand], last = tile_.cell[band * kBand + kBand - 1];
        for (int number = 0; number < tile_.tokens; ++number) {
            const TileToken& token = tile_.token[number];
            const bool sees_all = token.is_plain && token.first_cell <= first && first < last && last < token.end_cell;
            if (!sees_all) mask_token(number, band);
        }
    }

    void raise_peaks(int head, int band) const {
        float *scores = scores_of(head, band), *lanes = lanes_of(head);
        for (int left = queries_; left; --left, scores += kBand, lanes += kLanes) {
            Floats best = load(lanes);
            STRATA_UNROLL
            for (int n = 0; n < kBandVectors; ++n) best = maximum(best, load(scores + n * kLanes));
            store(lanes, best);
        }
    }

    void find_peaks() const {
        for (int head = 0; head < tile_.heads; ++head) {
            const float* lanes = lanes_of(head);
            for (int query = 0; query < queries_; ++query, lanes += kLanes) {
                tile_.peaks[head * tile_.result_stride + query] =
                    largest(_mm256_max_ps(_mm256_loadu_ps(lanes), _mm256_loadu_ps(lanes + kLanes - 8)));
            }
        }
    }

    // Turns scores into weights. These are added up as integers, for which it doesn't matter what lane a cell is in.
    // That rounds each by no more than adding it to a float of the full weight would.
    void weigh(int head, int band) const {
        const float* peaks = tile_.peaks + head * tile_.result_stride;
        float *scores = scores_of(head, band), *lanes = lanes_of(head);
        for (int left = queries_; left; --left, ++peaks, scores += kBand, lanes += kLanes) {
            Floats weights[kBandVectors];
            STRATA_UNROLL
            for (int n = 0; n < kBandVectors; ++n) {
                weights[n] = maximum(repeat(kNegligible), subtract(load(scores + n * kLanes), repeat(*peaks)));
            }
            raise_two(weights, kFullWeight, -kNegligibleWeight);  // which leaves a hidden cell with exactly 0
            Ints total = bits_of(load(lanes));
            STRATA_UNROLL
            for (int n = 0; n < kBandVectors; ++n) {
                store(scores + n * kLanes, weights[n]);
                total = add_ints(total, rounded(weights[n]));
            }
            store(lanes, from_bits(total));
        }
    }

    void add_values(const SquareReader& values, int head, int band) const {
        float* sums = tile_.sums + head * tile_.result_stride;
        for (int n = 0; n < values.squares(); ++n, sums += tile_.band_stride) {
            values.multiply(band, head, n, {queries_, scores_of(head, band), sums, band == 0});
        }
    }

    void find_totals() const {
        for (int head = 0; head < tile_.heads; ++head) {
            const auto* lanes = reinterpret_cast<const uint8_t*>(lanes_of(head));
            for (int query = 0; query < queries_; ++query) {
                uint32_t total = 0;
                for (int lane = 0; lane < kLanes; ++lane, lanes += sizeof total) total += read<uint32_t>(lanes);
                tile_.totals[head * tile_.result_stride + query] = float(total);
            }
        }
    }

    const AttentionTile& tile_;
    const int queries_, bands_;                    // the first is for each head
    const uint8_t* rows_[2 * kTileCells + kBand];  // in the order they are read: the keys', then the values'
};

inline void attend(const AttentionTile& tile) { TileWork(tile).run(); }

inline bool find_seen(const uint16_t* mask, int cells, uint32_t* bits) {
    const __m256i hidden = _mm256_set1_epi16(short(kHidden));
    __m256i biases = _mm256_setzero_si256();
    for (int first = 0; first < cells; first += kBand) {
        __m256i is_hidden[2];
        STRATA_UNROLL
        for (int side = 0; side < 2; ++side) {
            const __m256i halves = load32(mask + first + 16 * side);
            is_hidden[side] = _mm256_cmpeq_epi16(halves, hidden);
            biases = _mm256_or_si256(biases, _mm256_andnot_si256(is_hidden[side], halves));
        }
        const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(is_hidden[0], is_hidden[1]), 0xd8);
        *bits++ = ~uint32_t(_mm256_movemask_epi8(bytes));
    }
    return !_mm256_testz_si256(biases, biases);
}

constexpr AttentionKernels kAttentionKernels{find_seen, attend};

}  // namespace strata::cpu::STRATA_ISA::lanes
