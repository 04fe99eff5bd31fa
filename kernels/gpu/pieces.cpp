#include "gpu/pieces.h"

#include <algorithm>
#include <stdexcept>

#include "ggml/tensors.h"

namespace strata::gpu {

// ggml knows a graph by its first node, and runs it directly if any node has changed since the last time. So the piece
// is put behind a node that does nothing, and that changes every time.
void PieceRunner::launch(Backend* backend, const Graph& graph, Piece piece) {
    ++marker_.view_offs;
    nodes_.assign(1, &marker_);
    nodes_.insert(nodes_.end(), graph.nodes + piece.first, graph.nodes + piece.end);
    Graph part = graph;
    part.nodes = nodes_.data();
    part.n_nodes = int(nodes_.size());
    run(backend, part, 0);
}

void PieceRunner::launch_or_replay(Backend* backend, const Graph& graph, Piece piece, uint64_t uid) {
    Graph part = graph;
    part.nodes += piece.first;
    part.n_nodes = piece.end - piece.first;
    run(backend, part, uid);
}

void PieceRunner::run(Backend* backend, Graph part, uint64_t uid) {
    if (std::all_of(part.nodes, part.nodes + part.n_nodes, ggml::is_view)) return;
    part.uid = uid;
    if (compute_(backend, &part) != Status::Success) throw std::runtime_error("ggml failed to run part of a graph");
}

}  // namespace strata::gpu
