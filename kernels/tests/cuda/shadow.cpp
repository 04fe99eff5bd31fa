// Stands in for the arithmetic. ggml's CUDA backend calls `stub_shadow` after it has launched a node or a fused run of
// nodes. Their tensors are copied as they then are, as a kernel's arguments would be, so a stale graph stays stale.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "stub.h"

namespace {

using namespace stub;

struct Node {
    ggml_tensor result, sources[GGML_MAX_SRC];
    int used = 0;  // experts, if it is a router
};

void check_memory(const ggml_tensor& tensor, const ggml_tensor& node) {
    if (ggml_is_empty(&tensor) || place_of(tensor.data, ggml_nbytes(&tensor)) == Place::Device) return;
    die("%s (%s) uses %s, which is not in the card's memory", node.name, ggml_op_desc(&node), tensor.name);
}

const int32_t* ids_of(const ggml_tensor& ids, int64_t token) {
    return reinterpret_cast<const int32_t*>(static_cast<const char*>(ids.data) + token * ids.nb[1]);
}

// llama.cpp's cache repeats a slot of zeros for the CPU's routes, so a repeat only shows in the trace.
void check_ids(const ggml_tensor& product) {
    const ggml_tensor& ids = *product.src[2];
    for (int64_t token = 0; token < ids.ne[1]; ++token) {
        const int32_t* row = ids_of(ids, token);
        for (const int32_t* id = row; id != row + ids.ne[0]; ++id) {
            if (*id < 0 || *id >= product.src[0]->ne[2]) die("%s is given expert %d", product.name, *id);
            if (std::find(row, id, *id) != id) return trace("repeated expert in %s", product.name);
        }
    }
}

// ggml's kernels read a quantized row on to a multiple of 512 values, and multiply the excess by zero. So what follows
// each expert's last row must be there, and be finite.
void check_padding(const ggml_tensor& product) {
    const ggml_tensor &weights = *product.src[0], &ids = *product.src[2];
    std::vector<float> excess(-weights.ne[0] & 511);
    if (!ggml_is_quantized(weights.type) || excess.empty()) return;
    if (place_of(weights.data, ggml_nbytes(&weights) + ggml_row_size(weights.type, excess.size())) != Place::Device) {
        die("%s reads past the card's memory", product.name);
    }
    std::set<int32_t> experts;
    for (int64_t token = 0; computes() && token < ids.ne[1]; ++token) {
        const int32_t* row = ids_of(ids, token);
        experts.insert(row, row + ids.ne[0]);
    }
    for (const int32_t expert : experts) {
        const char* end = static_cast<const char*>(weights.data) + (expert + 1) * weights.nb[2];
        ggml_get_type_traits(weights.type)->to_float(end, excess.data(), int64_t(excess.size()));
        if (!std::all_of(excess.begin(), excess.end(), [](float value) { return std::isfinite(value); })) {
            die("%s reads what isn't finite after expert %d of %s", product.name, expert, weights.name);
        }
    }
}

// Draws from each layer's experts in order of their last use, so that the latest eighth has two routes in three.
void route(const ggml_tensor& order, int used) {
    static std::mutex mutex;
    static std::map<std::string, std::vector<int32_t>> layers;
    static std::mt19937 random;
    static const bool wanders = !setting("STUB_CUDA_SAME_ROUTES", 0);
    const std::lock_guard lock(mutex);
    std::vector<int32_t>& latest = layers[order.name];
    if (int64_t(latest.size()) != order.ne[0]) {
        latest.resize(order.ne[0]);
        std::iota(latest.begin(), latest.end(), 0);
        std::shuffle(latest.begin(), latest.end(), random);
    }
    for (int64_t token = 0; token < order.ne[1]; ++token) {
        for (auto next = latest.begin(); wanders && next != latest.begin() + used; ++next) {
            const auto chosen = next + long((latest.end() - next) * std::pow(random() / 0x1p32, 5.2));
            std::rotate(next, chosen, chosen + 1);
        }
        memcpy(static_cast<char*>(order.data) + token * order.nb[1], latest.data(), order.nb[1]);
    }
}

void compute(ggml_tensor* node) {
    ggml_cgraph graph{};
    graph.size = graph.n_nodes = 1;
    graph.nodes = &node;
    ggml_cplan plan = ggml_graph_plan(&graph, 1, nullptr);
    thread_local std::vector<uint8_t> scratch;
    scratch.resize(std::max(scratch.size(), plan.work_size));
    plan.work_data = scratch.data();
    if (ggml_graph_compute(&graph, &plan) != GGML_STATUS_SUCCESS) die("the CPU can't compute %s", node->name);
}

void run(Node& node) {
    ggml_tensor& result = node.result;
    check_memory(result, result);
    for (const ggml_tensor* source : result.src) {
        if (source) check_memory(*source, result);
    }
    if (result.op == GGML_OP_MUL_MAT_ID) {
        check_ids(result);
        check_padding(result);
    }
    const bool finds_slots = result.op == GGML_OP_GET_ROWS && strstr(result.name, "moe_slots");  // in llama.cpp's cache
    if (computes() || finds_slots) return compute(&result);
    if (node.used) return route(result, node.used);
    if (result.flags & GGML_TENSOR_FLAG_OUTPUT && ggml_is_contiguous(&result))
        memset(result.data, 0, ggml_nbytes(&result));
}

bool does_nothing(const ggml_tensor* node) {
    return ggml_op_is_empty(node->op) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE);
}

}  // namespace

void stub_shadow(cudaStream_t stream, const ggml_cgraph* graph, int first, int last) {
    trace("node %s %s +%d", ggml_op_desc(graph->nodes[first]), graph->nodes[first]->name, last - first);
    for (int index = first; index <= last; ++index) {
        const ggml_tensor* tensor = graph->nodes[index];
        if (does_nothing(tensor)) continue;
        const auto node = std::make_shared<Node>();
        node->result = *tensor;
        node->result.buffer = nullptr;
        for (int source = 0; source < GGML_MAX_SRC; ++source) {
            if (!tensor->src[source]) continue;
            node->result.src[source] = &(node->sources[source] = *tensor->src[source]);
            node->sources[source].buffer = nullptr;
        }
        if (tensor->op == GGML_OP_ARGSORT) {
            const ggml_tensor* next = index + 1 < graph->n_nodes ? graph->nodes[index + 1] : nullptr;
            node->used = next && next->view_src == tensor ? next->ne[0] : tensor->ne[0];
        }
        enqueue(stream, {Work::Shadow, [node] { run(*node); }});
    }
}
