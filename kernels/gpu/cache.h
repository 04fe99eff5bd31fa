// One GPU's expert cache: the memory, and each layer's share of it.
//
// The slots lie in a buffer of the cache's own, and in the tail of llama.cpp's compute buffer, which only a long batch
// needs. A long batch also stages whole layers at the start of the cache's buffer. The layers whose slots it overwrites
// are filled again when a short batch next needs them.
#pragma once

#include <deque>

#include "gpu/uploader.h"

namespace strata::gpu {

struct Budget {
    size_t own;   // bytes for slots in a buffer of the cache's own
    size_t tail;  // and at the end of the compute buffer
};

class Cache {
public:
    // Takes over `upload_stream`.
    Cache(std::deque<Layer> layers, Budget budget, Backend* upload_stream, MakeDriver make_driver, Report& report);

    Device* device() const { return uploader_.stream()->device; }
    Driver& driver() { return *driver_; }
    Buffer* buffer() const { return memory_.buffer(); }
    Uploader& uploader() { return uploader_; }
    Swapper& swapper() { return swapper_; }

    // Null if the tensor is none of the cache's.
    Layer* layer_of(const Tensor* weights);

    // Counts the times that the slots have moved.
    int layout() const { return layout_; }

    // A graph has been given the first `extent` bytes of the compute buffer. No swap may be under way. Slots that a
    // long batch overlaps are given up to it, and those that a short one overlaps move for good.
    void share(Span compute_buffer, size_t extent, bool long_batch);

    // Borrows room for two layers' experts, or for one if that is all there is.
    std::vector<uint8_t*> claim_staging();

    // Gives these layers their slots back, if a long batch has overwritten them.
    void refill(const std::vector<Layer*>& layers);

    // After a failure, the tables may list experts that never arrived.
    void forget_all();

private:
    void evict(Span span);
    void lay_out();

    std::deque<Layer> layers_;
    Budget budget_;
    Report& report_;
    size_t staging_bytes_;
    Span compute_buffer_, tail_;
    int layout_ = 0;
    Memory memory_;
    Uploader uploader_;
    std::unique_ptr<Driver> driver_;
    Swapper swapper_;  // last, so that it stops first
};

}  // namespace strata::gpu
