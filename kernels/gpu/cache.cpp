#include "gpu/cache.h"

#include <functional>
#include <utility>

namespace strata::gpu {
namespace {

using Layers = std::deque<Layer>::iterator;

// Room for the slots that one token needs, plus the most alignment padding that any number of slots could need.
size_t least_bytes(Layers first, Layers end) {
    size_t bytes = 0;
    for (; first != end; ++first) bytes += first->bytes_for(first->used) + kMostStacks * aligned(1);
    return bytes;
}

// A draft head's layer can be several times as large as the model's, and is never staged.
size_t largest_layer(const std::deque<Layer>& layers) {
    size_t bytes = 0;
    for (const Layer& layer : layers) bytes = std::max(bytes, layer.is_heads() ? 0 : layer.bytes_for(layer.experts));
    return bytes;
}

// Gives each layer the same share of its experts. What rounding leaves over goes to the next.
void divide(Span span, Layers first, Layers end) {
    const auto wanted = [](const Layer& layer) { return double(layer.experts - layer.used) * layer.expert_bytes(); };
    double all = 1, owed = 0;
    for (auto layer = first; layer != end; ++layer) all += wanted(*layer);
    const double share = double(span.size - least_bytes(first, end)) / all;
    for (auto layer = first; layer != end; ++layer) {
        owed += share * wanted(*layer);
        const int more = int(std::min<double>(layer->experts - layer->used, owed / layer->expert_bytes()));
        owed -= double(more) * layer->expert_bytes();
        layer->start = span.start;
        layer->slots = layer->used + more;
        span.start += layer->region().size;
    }
}

}  // namespace

Cache::Cache(std::deque<Layer> layers, Budget budget, Backend* upload_stream, MakeDriver make_driver,
             PinnedBuffers& pinned, HostExperts& host, Report& report)
    : layers_(std::move(layers)),
      budget_(budget),
      pinned_(pinned),
      host_(host),
      report_(report),
      memory_(Memory::on_device(upload_stream->device, std::max({budget.own, largest_layer(layers_),
                                                                 least_bytes(layers_.begin(), layers_.end())}))),
      uploader_(upload_stream, memory_, pinned.bounce, report),
      driver_(make_driver(memory_.data())),
      swapper_(uploader_, *driver_, report) {
    lay_out();
}

Layer* Cache::layer_of(const Tensor* weights) {
    const auto has_it = [weights](const Layer& layer) { return layer.stack_of(weights) >= 0; };
    const auto found = std::find_if(layers_.begin(), layers_.end(), has_it);
    return found == layers_.end() ? nullptr : &*found;
}

// A draft head's layers come last, and stay out of the tail: they run between the model's batches. What the slots leave
// of the cache's own buffer is at its start, where room is borrowed first.
void Cache::lay_out() {
    forget_all();
    const auto heads = std::find_if(layers_.begin(), layers_.end() - 1, std::mem_fn(&Layer::is_heads));
    const auto add_bytes = [](double bytes, const Layer& layer) { return bytes + layer.bytes_for(layer.experts); };
    double room = std::accumulate(layers_.begin(), layers_.end(), 0.0, add_bytes);
    room *= double(tail_.size) / double(tail_.size + budget_.own + 1);
    auto middle = layers_.begin();
    while (middle != heads && room > add_bytes(0, *middle) / 2) room -= add_bytes(0, *middle++);
    while (least_bytes(layers_.begin(), middle) > tail_.size) --middle;
    divide(tail_, layers_.begin(), middle);
    const size_t own = std::max(budget_.own, least_bytes(middle, layers_.end()));
    divide({memory_.data() + (memory_.size() - own) / aligned(1) * aligned(1), own}, middle, layers_.end());
    ++layout_;
}

void Cache::share(Span compute_buffer, size_t extent, bool is_staged) {
    const bool is_new = compute_buffer.start != compute_buffer_.start || compute_buffer.size != compute_buffer_.size;
    const Span taken{compute_buffer.start, extent};
    if (is_new || (!is_staged && taken.overlaps(tail_))) {
        size_t kept = compute_buffer.size - std::min(compute_buffer.size, budget_.tail);
        if (!is_staged && extent > kept) kept = extent + extent / 4;  // so that it needn't happen again soon
        kept = std::min(aligned(kept), compute_buffer.size);
        compute_buffer_ = compute_buffer;
        const Span tail{compute_buffer.start + kept, compute_buffer.size - kept};
        if (std::exchange(tail_, tail).size || tail.size) lay_out();
    }
    extent_ = extent;
    evict(taken);
}

void Cache::evict(Span span) {
    swapper_.drain();
    for (Layer& layer : layers_) {
        if (!layer.filled || !layer.region().overlaps(span)) continue;
        layer.table.clear();
        layer.filled = false;
    }
}

void Cache::forget_all() {
    swapper_.drain();
    for (Layer& layer : layers_) {
        layer.table.clear();
        layer.filled = false;
    }
}

std::optional<Span> Cache::find_room(size_t bytes, Span taken) const {
    const size_t in_use = std::min(aligned(extent_), compute_buffer_.size);
    const Span unused{compute_buffer_.start + in_use, compute_buffer_.size - in_use},
        own{memory_.data(), memory_.size()};
    std::optional<Span> best;
    size_t least_lost = SIZE_MAX;
    for (uint8_t* start : {unused.start, own.start, taken.end()}) {
        const Span room{start, bytes};
        if (!start || room.overlaps(taken) || !(unused.contains(room) || own.contains(room))) continue;
        size_t lost = 0;
        for (const Layer& layer : layers_)
            lost += layer.filled && layer.region().overlaps(room) ? layer.region().size : 0;
        if (lost < least_lost) best = room, least_lost = lost;
    }
    return best;
}

void Cache::refill(const std::vector<Layer*>& layers) {
    if (std::all_of(layers.begin(), layers.end(), [](const Layer* layer) { return layer->filled; })) return;
    swapper_.drain();
    for (Layer* layer : layers) {
        if (std::exchange(layer->filled, true)) continue;
        memory_.clear(layer->region());
        uploader_.add(slots_of(*layer), host_.transfers(*layer, layer->table.fill(layer->slots)));
        report_.count(kRefills);
    }
    report_.fail(uploader_.finish());
    api().synchronize(uploader_.stream());
}

// The experts go in falling order, so that each is a copy of its own, as misses are.
void Cache::time_uploads(SpeedMeter& meter) {
    constexpr int kExperts = 32, kRounds = 3;
    for (const Whereabouts kind : {Whereabouts::Pinned, Whereabouts::Unpinned}) {
        for (const Layer& layer : layers_) {
            std::vector<Move> moves;
            for (int expert = layer.experts - 1; expert >= 0 && moves.size() < kExperts; --expert) {
                if (host_.whereabouts(layer, expert) == kind) moves.push_back({expert, int(moves.size())});
            }
            if (moves.empty() || layer.is_heads()) continue;
            const Span room = find_room(layer.bytes_for(int(moves.size())), {}).value();
            evict(room);
            for (int round = 0; round < kRounds; ++round) {
                const uint64_t start = nanoseconds();
                uploader_.add({&layer, room.start, int(moves.size())}, host_.transfers(layer, moves));
                report_.fail(uploader_.finish());
                api().synchronize(uploader_.stream());
                meter.note_upload(kind, nanoseconds() - start, moves.size() * layer.expert_bytes());
            }
            break;
        }
    }
}

}  // namespace strata::gpu
