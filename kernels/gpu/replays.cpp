#include "gpu/replays.h"

#include <algorithm>

namespace strata::gpu {
namespace {

// The name is left out: it changes no launch.
uint64_t with_tensor(uint64_t signature, const Tensor& tensor) {
    for (const int64_t elements : tensor.ne) signature = mixed(signature, elements);
    for (const size_t stride : tensor.nb) signature = mixed(signature, stride);
    return mixed(mixed(signature, uint64_t(tensor.type)), uintptr_t(tensor.data));
}

}  // namespace

uint64_t mixed(uint64_t signature, uint64_t value) {
    signature = (signature ^ value) * 0x9E3779B97F4A7C15;
    return signature ^ signature >> 29;
}

uint64_t signature_of(const Graph& graph) {
    uint64_t signature = graph.n_nodes;
    for (int index = 0; index < graph.n_nodes; ++index) {
        const Tensor& node = *graph.nodes[index];
        signature = mixed(mixed(with_tensor(signature, node), uint64_t(node.op)), node.flags);
        for (const int32_t parameter : node.op_params) signature = mixed(signature, uint32_t(parameter));
        for (const Tensor* source : node.src)
            signature = source ? with_tensor(signature, *source) : mixed(signature, 1);
    }
    return signature;
}

Replays::Segments* Replays::find(Backend* backend, uint64_t signature, int tokens, size_t blocks) {
    if (sizes_seen_[backend].insert(tokens).second) return nullptr;
    const auto [found, is_new] = entries_.try_emplace({backend, signature});
    Entry& entry = found->second;
    entry.blocks = blocks;
    entry.last_use = ++uses_;
    if (is_new) trim();
    return &entry.segments;
}

void Replays::trim() {
    size_t blocks = 0;
    for (const auto& [key, entry] : entries_) blocks += entry.blocks;
    while (blocks > most_blocks_ && entries_.size() > 1) {
        const auto oldest = std::min_element(entries_.begin(), entries_.end(), [](const auto& one, const auto& other) {
            return one.second.last_use < other.second.last_use;
        });
        blocks -= oldest->second.blocks;
        entries_.erase(oldest);
    }
}

void Replays::forget(Backend* backend) {
    entries_.erase(entries_.lower_bound({backend, 0}), entries_.upper_bound({backend, UINT64_MAX}));
    sizes_seen_.erase(backend);
}

}  // namespace strata::gpu
