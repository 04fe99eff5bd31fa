#include "cpu/attention.h"

#include <cmath>

namespace strata::cpu {
namespace {

constexpr int kLeastPartCells = 256;
constexpr int kEnoughTasks = 32;  // whatever the number of threads, which must not change the order of a sum

}  // namespace

AttentionJob::AttentionJob(const Attention& attention, AttendFunction attend, int /* threads */)
    : attention_(attention),
      attend_(attend),
      group_(attention.heads / attention.kv_heads),
      tiles_per_head_(divide_up(attention.tokens * group_, kTileQueries)),
      tiles_(attention.slices * attention.kv_heads * tiles_per_head_),
      // With too few tiles to go round, as when decoding, threads divide the cells among them too.
      parts_(std::clamp(kEnoughTasks / tiles_, 1, divide_up(attention.cells, kLeastPartCells))),
      result_floats_(kTileQueries * (attention.value_size + 2)),
      results_(
          (parts_ > 1 ? shared_ : private_).add((parts_ > 1 ? tiles_ * parts_ : 1) * result_floats_ * sizeof(float))),
      scratch_(private_.add(kBlockCells * (attention.key_size + attention.value_size) * sizeof(float))) {}

// A query is one head of one token. Later tokens see more cells, so their tiles are handed out first.
AttentionJob::Place AttentionJob::place_of(int tile) const {
    const int heads = attention_.slices * attention_.kv_heads, head = tile % heads;
    const int first = (tiles_per_head_ - 1 - tile / heads) * kTileQueries;
    return {head / attention_.kv_heads, head % attention_.kv_heads, first,
            std::min(kTileQueries, attention_.tokens * group_ - first)};
}

void AttentionJob::attend_part(int thread, int number, int part, float* results) {
    const Attention& all = attention_;
    const Place place = place_of(number);
    const int blocks = all.cells / kBlockCells;
    AttentionTile tile;
    tile.queries = place.queries;
    tile.first_cell = blocks * part / parts_ * kBlockCells;
    tile.end_cell = blocks * (part + 1) / parts_ * kBlockCells;
    tile.key_size = all.key_size;
    tile.value_size = all.value_size;
    tile.scale = all.scale;
    for (int index = 0; index < place.queries; ++index) {
        const int token = (place.first_query + index) / group_,
                  head = place.kv_head * group_ + (place.first_query + index) % group_;
        tile.query[index] = all.queries.at<float>(token, head, place.slice);
        tile.mask[index] = all.masks.at<uint16_t>(token, 0, place.slice);
    }
    tile.cell_list = all.cell_lists.at<int32_t>(0, 0, place.slice);
    tile.keys = all.keys.at<uint8_t>(0, place.kv_head, place.slice);
    tile.values = all.values.at<uint8_t>(0, place.kv_head, place.slice);
    tile.key_stride = all.keys.strides[0];
    tile.value_stride = all.values.strides[0];
    tile.peaks = results;
    tile.totals = results + kTileQueries;
    tile.sums = results + 2 * kTileQueries;
    tile.scratch = own<float>(thread, scratch_);
    attend_(tile);
}

void AttentionJob::merge(int tile, float* results) {
    const Place place = place_of(tile);
    const int size = attention_.value_size;
    for (int index = 0; index < place.queries; ++index) {
        const int token = (place.first_query + index) / group_,
                  head = place.kv_head * group_ + (place.first_query + index) % group_;
        const float sink = attention_.sinks ? attention_.sinks[head] : -INFINITY;
        float peak = sink;
        for (int part = 0; part < parts_; ++part) peak = std::max(peak, results[part * result_floats_ + index]);
        float total = attention_.sinks ? std::exp(sink - peak) : 0;
        for (int part = 0; part < parts_; ++part) {
            float* own = results + part * result_floats_;
            own[index] = own[index] == peak ? 1 : std::exp(own[index] - peak);  // from here on, the part's weight
            total += own[index] * own[kTileQueries + index];
        }
        float* output = attention_.outputs.at<float>(token, head, place.slice);
        std::fill_n(output, size, 0.0f);
        for (int part = 0; part < parts_ && total > 0; ++part) {
            const float *own = results + part * result_floats_, *sums = own + 2 * kTileQueries + index * size;
            const float weight = own[index] / total;
            for (int column = 0; column < size; ++column) output[column] += weight * sums[column];
        }
    }
}

void AttentionJob::run(int thread) {
    if (parts_ == 1) {
        attending_.run(tiles_, [&](int tile) {
            attend_part(thread, tile, 0, own<float>(thread, results_));
            merge(tile, own<float>(thread, results_));
        });
        return;
    }
    float* results = shared<float>(results_);
    attending_.run_and_wait(tiles_ * parts_, [&](int task) {
        attend_part(thread, task / parts_, task % parts_, results + task * result_floats_);
    });
    merging_.run(tiles_, [&](int tile) { merge(tile, results + tile * parts_ * result_floats_); });
}

}  // namespace strata::cpu
