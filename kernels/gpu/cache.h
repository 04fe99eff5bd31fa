// One GPU's expert cache: the memory, and each layer's share of it.
//
// The slots lie in a buffer of the cache's own, and in the tail of llama.cpp's compute buffer, which only a long batch
// needs. A staged batch borrows room from either, wherever that costs the fewest slots. The layers whose slots are
// overwritten are filled again when a short batch next needs them.
#pragma once

#include <deque>
#include <optional>

#include "gpu/pinned_buffers.h"
#include "gpu/uploader.h"

namespace strata::gpu {

struct Budget {
    size_t own;   // bytes for slots in a buffer of the cache's own
    size_t tail;  // and at the end of the compute buffer
};

class Cache {
public:
    // Takes over `upload_stream`.
    Cache(std::deque<Layer> layers, Budget budget, Backend* upload_stream, MakeDriver make_driver,
          PinnedBuffers& pinned, HostExperts& host, Report& report);

    Device* device() const { return uploader_.stream()->device; }
    const std::deque<Layer>& layers() const { return layers_; }
    Driver& driver() { return *driver_; }
    Buffer* buffer() const { return memory_.buffer(); }
    PinnedBuffers& pinned() { return pinned_; }
    HostExperts& host() { return host_; }
    Uploader& uploader() { return uploader_; }
    Swapper& swapper() { return swapper_; }

    // Null if the tensor is none of the cache's.
    Layer* layer_of(const Tensor* weights);

    // Counts the times that the slots have moved.
    int layout() const { return layout_; }

    // A graph has been given the first `extent` bytes of the compute buffer. No swap may be under way. Slots that a
    // staged batch overlaps are given up to it, and those that a short one overlaps move for good.
    void share(Span compute_buffer, size_t extent, bool is_staged);

    // Room that doesn't overlap `taken` and that the current graph doesn't use. With nothing taken, there is always
    // enough for one whole layer.
    std::optional<Span> find_room(size_t bytes, Span taken) const;

    // Empties the slots of every layer that has any there.
    void evict(Span span);

    // Gives these layers their slots back, if a staged batch has overwritten them.
    void refill(const std::vector<Layer*>& layers);

    // After a failure, the tables may list experts that never arrived.
    void forget_all();

    // Times some uploads of each kind. It may cost slots, and a graph must have shown the experts' tensors.
    void time_uploads(SpeedMeter& meter);

private:
    void lay_out();

    std::deque<Layer> layers_;
    Budget budget_;
    PinnedBuffers& pinned_;
    HostExperts& host_;
    Report& report_;
    Span compute_buffer_, tail_;
    size_t extent_ = 0;  // of the current graph in the compute buffer
    int layout_ = 0;
    Memory memory_;
    Uploader uploader_;
    std::unique_ptr<Driver> driver_;
    Swapper swapper_;  // last, so that it stops first
};

}  // namespace strata::gpu
