#include "ggml/block.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "ggml/host.h"
#include "ggml/nodes.h"
#include "ggml/state.h"
#include "tiers/counters.h"
#include "tiers/tiered_job.h"

namespace strata::ggml {
namespace {

using cpu::Activation, cpu::kDown, cpu::kGate, cpu::kUp;
using Value = Activation::Value;

constexpr int kMostNodes = 96;  // from a block's first product to its last node

// The factors, one for each expert, if `factors` picks among them by route.
const Tensor* expert_scales(const Tensor* factors, const Tensor* product) {
    if (factors->op != Op::GetRows || factors->ne[0] != 1 || factors->src[0]->op != Op::Repeat) return nullptr;
    const Tensor* reshaped = factors->src[0]->src[0];
    const Tensor* scales = reshaped->op == Op::Reshape ? reshaped->src[0] : reshaped;
    const bool fits = scales->op == Op::None && has_float_rows(scales) && scales->ne[0] == product->src[0]->ne[2];
    return fits ? scales : nullptr;
}

bool is_half_of(const Tensor* view, const Tensor* whole) {
    return 2 * view->ne[0] == whole->ne[0] && (view->view_offs == 0 || 2 * view->view_offs == whole->nb[1]) &&
           view->ne[1] == whole->ne[1] && view->ne[2] == whole->ne[2] && view->nb[1] == whole->nb[1] &&
           view->nb[2] == whole->nb[2];
}

// Whether a kernel's inputs can be as large as a float. Some of ggml's pass through F16.
bool has_float_range(const cpu::Kernel& kernel) {
    const Type input = host().cpu_traits(kernel.type)->vec_dot_type;
    return kernel.native || input == Type::F32 || input == Type::BF16 || input == Type::Q8_K;
}

// Works back from the last product to the first, and then on over what scales and shifts its result.
class Matcher {
public:
    Matcher(const Graph& graph, int first) : graph_(graph), end_(std::min(graph.n_nodes, first + kMostNodes)) {
        block_.layer = expert_name(graph.nodes[first]->src[0]).layer;
        block_.first = first;
        block_.inputs = graph.nodes[first]->src[1];
        block_.ids = graph.nodes[first]->src[2];
        nodes_.reserve(16);
    }

    std::optional<Block> match() {
        if (!find_down()) return {};
        const Tensor* down = take(graph_.nodes[block_.down]);
        const Tensor* hidden = skip_divisor(down);
        if (value_of(hidden) == Activation::kUnknown || !block_.projections[kUp].product) return {};
        if (!take_result(down) || !is_closed()) return {};
        return block_;
    }

private:
    const Tensor* take(const Tensor* node) {
        if (!is_taken(node)) nodes_.push_back(node);
        return node;
    }

    bool is_taken(const Tensor* node) const { return std::find(nodes_.begin(), nodes_.end(), node) != nodes_.end(); }

    bool find_down() {
        for (block_.down = block_.first + 1; block_.down < end_; ++block_.down) {
            const Tensor* node = graph_.nodes[block_.down];
            if (node->op != Op::MulMatId || node->src[2] != block_.ids || node->src[1] == block_.inputs) continue;
            return is_routed_product(node) && expert_name(node->src[0]).layer == block_.layer;
        }
        return false;
    }

    // Some graphs divide each route's values by a power of two to keep them within F16, and multiply the result back.
    const Tensor* skip_divisor(const Tensor* down) {
        const Tensor* quotient = down->src[1];
        if (quotient->op != Op::Div || quotient->src[1]->ne[0] != 1) return quotient;
        if (!has_float_range(*cpu::find_kernel(down->src[0]->type))) return quotient;
        const Tensor* hidden = take(quotient)->src[0];
        divisor_ = quotient->src[1];
        for (const Tensor* node = divisor_; node && node != hidden && !node->src[1]; node = node->src[0]) take(node);
        return hidden;
    }

    // llama.cpp's own cache picks biases and scales by the true ids, and gives the products -1 for the GPU's routes.
    bool picks_by_route(const Tensor* ids) const { return ids == block_.ids || block_.layer >= 0; }

    bool is_bias(const Tensor* sum) const {
        return sum->op == Op::AddId && has_float_rows(sum->src[1]) && picks_by_route(sum->src[2]);
    }

    const Tensor* take_scales(const Tensor* node) {
        if (node->op != Op::Mul || node->src[0]->op != Op::MulMatId) return nullptr;
        const Tensor *factors = node->src[1], *scales = expert_scales(factors, node->src[0]);
        if (!scales || !picks_by_route(factors->src[1])) return nullptr;
        take(node), take(factors), take(factors->src[0]);
        return scales;
    }

    Value projection_of(const Tensor* node) {
        Projection found;
        const Tensor* half = node->op == Op::View ? take(node) : nullptr;
        found.rows = int(node->ne[0]);
        if (half) node = node->src[0];
        if (half && !is_half_of(half, node)) return Activation::kUnknown;
        if (is_bias(node)) found.bias = take(node)->src[1], node = node->src[0];
        if ((found.scale = take_scales(node))) node = node->src[0];
        if (!is_routed_product(node) || node->src[1] != block_.inputs || node->src[2] != block_.ids) {
            return Activation::kUnknown;
        }
        const ExpertName name = expert_name(node->src[0]);
        const bool is_gate = half ? half->view_offs == 0 : name.role == kGate;
        Projection& projection = block_.projections[is_gate ? kGate : kUp];
        const bool as_stored = name.layer == block_.layer && (name.layer < 0 || name.merged == bool(half));
        if (projection.product || !as_stored) return Activation::kUnknown;
        found.product = take(node);
        found.first_row = half && !is_gate ? found.rows : 0;
        projection = found;
        return is_gate ? Activation::kGates : Activation::kUps;
    }

    Value unary_of(const Tensor* node) {
        Activation& steps = block_.activation;
        const Value value = value_of(node->src[0]);
        switch (UnaryOp(node->op_params[0])) {
            case UnaryOp::Tanh:
                return steps.tanh(value);
            case UnaryOp::Relu:
                return steps.relu(value);
            case UnaryOp::Sigmoid:
                return steps.sigmoid(value);
            case UnaryOp::Gelu:
                return steps.gelu(value);
            case UnaryOp::Silu:
                return steps.silu(value);
        }
        return Activation::kUnknown;
    }

    Value gated_unit_of(const Tensor* node) {
        if (!node->src[1] || node->op_params[1] != 0) return Activation::kUnknown;  // its halves are swapped
        Activation& steps = block_.activation;
        const Value gate = value_of(node->src[0]), up = value_of(node->src[1]);
        switch (GluOp(node->op_params[0])) {
            case GluOp::ReGlu:
                return steps.product(steps.relu(gate), up);
            case GluOp::GeGlu:
                return steps.product(steps.gelu(gate), up);
            case GluOp::SwiGlu:
                return steps.gated(gate, up, {1, INFINITY, 0});
            case GluOp::SwiGluOai:
                return steps.gated(gate, up, {float_parameter(node, 2), float_parameter(node, 3), 1});
            case GluOp::SwiGluClamp:
                return steps.gated(gate, up, {1, float_parameter(node, 3), 0});
        }
        return Activation::kUnknown;
    }

    Value new_value_of(const Tensor* node) {
        Activation& steps = block_.activation;
        const Tensor *left = node->src[0], *right = node->src[1];
        switch (node->op) {
            case Op::Unary:
                return unary_of(node);
            case Op::Glu:
                return gated_unit_of(node);
            case Op::Scale:
                return steps.affine(value_of(left), float_parameter(node, 0), float_parameter(node, 1));
            case Op::Clamp:
                return steps.clamp(value_of(left), float_parameter(node, 0), float_parameter(node, 1));
            case Op::Sqr:
                return steps.product(value_of(left), value_of(left));
            case Op::Mul:
                if (right->ne[0] != left->ne[0]) return projection_of(node);
                return steps.product(value_of(left), value_of(right));
            default:
                return projection_of(node);
        }
    }

    Value value_of(const Tensor* node) {
        for (const auto& [known, value] : values_) {
            if (known == node) return value;
        }
        if (nodes_.size() > kMostNodes) return Activation::kUnknown;
        const Value value = new_value_of(take(node));
        return values_.emplace_back(node, value).second;
    }

    // Moves on to the only node that reads the result so far, if `accepts` takes it.
    template <class Test>
    bool extend(Test accepts) {
        const Tensor* result = graph_.nodes[block_.last];
        for (int index = block_.last + 1; index < end_; ++index) {
            const Tensor* node = graph_.nodes[index];
            if (node->src[0] != result) continue;
            if (!is_private(graph_, result) || !accepts(node)) return false;
            take(node);
            block_.last = index;
            return true;
        }
        return false;
    }

    bool take_result(const Tensor* product) {
        Projection& down = block_.projections[kDown] = {product, nullptr, nullptr, 0, int(product->ne[0])};
        block_.last = block_.down;
        extend([&](const Tensor* node) { return (down.scale = take_scales(node)); });
        const auto multiplies_back = [&](const Tensor* node) {
            return node->op == Op::Mul && node->src[1] == divisor_;
        };
        if (divisor_ && !extend(multiplies_back)) return false;
        // With other ids, the bias would also apply to routes that are not computed here.
        if (extend([&](const Tensor* node) { return is_bias(node) && node->src[2] == block_.ids; })) {
            down.bias = graph_.nodes[block_.last]->src[1];
        }
        return true;
    }

    // Whether the block's nodes all lie between its first and its last, and no other reads what is in between.
    bool is_closed() {
        size_t found = 0;
        block_.alone = true;
        for (int index = block_.first; index <= block_.last; ++index) {
            const Tensor* node = graph_.nodes[index];
            if (!is_taken(node)) {
                block_.alone &= is_view(node);
                continue;
            }
            int uses = 0;
            for (const Tensor* reader : nodes_) uses += int(std::count(reader->src, reader->src + 3, node));
            if (index < block_.last && !is_private(graph_, node, uses)) return false;
            ++found;
        }
        return found == nodes_.size() && is_taken(graph_.nodes[block_.first]);
    }

    const Graph& graph_;
    int end_;
    Block block_{};
    const Tensor* divisor_ = nullptr;
    std::vector<const Tensor*> nodes_;
    std::vector<std::pair<const Tensor*, Value>> values_;
};

cpu::Projection for_kernels(const Projection& projection, cpu::Role role, const HostData& host_data) {
    const Tensor* weights = projection.product->src[0];
    cpu::Projection result{weights_of(weights), role};
    result.data = static_cast<uint8_t*>(host_data(weights)) + projection.first_row * result.row_bytes;
    result.rows = projection.rows;
    if (projection.scale) result.scales = static_cast<float*>(host_data(projection.scale));
    if (const Tensor* bias = projection.bias) {
        result.bias = {static_cast<float*>(host_data(bias)) + projection.first_row, bias->nb[1]};
    }
    return result;
}

cpu::ExpertBlock routes_of(const Tensor* product) {
    const Tensor *inputs = product->src[1], *ids = product->src[2];
    cpu::ExpertBlock block{};
    block.vectors = &cpu::vector_ops();
    block.experts = int(product->src[0]->ne[2]);
    block.slots = int(ids->ne[0]);
    block.tokens = int(ids->ne[1]);
    block.inputs = rows_of<const float>(inputs, 2);
    block.inputs_by_slot = inputs->ne[1] > 1;
    block.ids = rows_of<const int32_t>(ids);
    return block;
}

}  // namespace

ExpertName expert_name(const Tensor* weights) {
    const std::string_view name = weights->name;
    const auto has = [&](const char* part) { return name.find(part) != name.npos; };
    ExpertName found{-1, has("_down_") ? kDown : has("_gate_") ? kGate : kUp, has("_gate_up_")};
    const bool is_experts = name.substr(0, 4) == "blk." && has(".ffn_") && has("_exps.weight") && !is_lora(weights);
    if (is_experts) found.layer = std::atoi(weights->name + 4);
    return found;
}

bool is_routed_product(const Tensor* node) {
    if (node->op != Op::MulMatId) return false;
    const Tensor *weights = node->src[0], *inputs = node->src[1], *ids = node->src[2];
    return !is_lora(weights) && cpu::find_kernel(weights->type) && has_plain_rows(weights) && has_float_rows(inputs) &&
           (inputs->ne[1] == 1 || inputs->ne[1] == ids->ne[0]) && ids->nb[0] == sizeof(int32_t);
}

std::optional<Block> match_block(const Graph& graph, int first) { return Matcher(graph, first).match(); }

cpu::ExpertBlock describe(const Block& block, const HostData& host_data) {
    const Projection* projections = block.projections;
    cpu::ExpertBlock result = routes_of(projections[kUp].product);
    if (projections[kGate].product) result.gate = for_kernels(projections[kGate], kGate, host_data);
    result.up = for_kernels(projections[kUp], kUp, host_data);
    result.down = for_kernels(projections[kDown], kDown, host_data);
    result.activation = block.activation;
    result.counts = tiers::routing_counts(block.layer, result.experts);
    return result;
}

cpu::ExpertBlock describe(const Projection& projection, cpu::Role role) {
    cpu::ExpertBlock result = routes_of(projection.product);
    result.down = for_kernels(projection, role, [](const Tensor* tensor) { return tensor->data; });
    if (role == kDown)
        result.counts = tiers::routing_counts(expert_name(projection.product->src[0]).layer, result.experts);
    return result;
}

std::unique_ptr<cpu::Job> make_expert_job(const cpu::ExpertBlock& block, int layer, int threads) {
    const tiers::Tiers& tiers = state().tiers;
    if (tiers.disk && tiers.disk->holds(layer)) return std::make_unique<tiers::TieredJob>(block, layer, tiers, threads);
    return std::make_unique<cpu::ExpertJob>(block, threads);
}

}  // namespace strata::ggml
