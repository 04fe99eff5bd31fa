// Hands ggml the nodes of a graph that lie between the engine's own kernels.
#pragma once

#include <vector>

#include "gpu/abi.h"

namespace strata::gpu {

struct Piece {
    int first, end;
};

using Compute = Status (*)(Backend*, Graph*);

// For one thread at a time. Its methods throw std::runtime_error.
class PieceRunner {
public:
    explicit PieceRunner(Compute compute) : compute_(compute) {}

    // ggml launches each node, and neither captures nor replays a CUDA graph. So the caller may be recording.
    void launch(Backend* backend, const Graph& graph, Piece piece);

    // ggml keeps a CUDA graph for the piece where it can, and replays that while `uid` is the same.
    void launch_or_replay(Backend* backend, const Graph& graph, Piece piece, uint64_t uid);

private:
    void run(Backend* backend, Graph part, uint64_t uid);

    Compute compute_;
    Tensor marker_{};
    std::vector<Tensor*> nodes_;
};

}  // namespace strata::gpu
