// Strata's expert cache on CUDA: the hits of a batch run on the GPU while the CPU computes the misses.
#include <random>
#include <set>

#include "cuda/card.cuh"
#include "ggml/host.h"

namespace strata::cuda {
namespace {

constexpr double kLargestError = 0.05;  // the CPU rounds activations to 8 bits, and the GPU doesn't

struct Card {
    int device;
    std::map<int, CachedLayer> layers;
    std::unique_ptr<Launcher> launcher;
    std::unique_ptr<Copier> copier;  // last, so that it stops before the slots are freed
};

std::vector<float> compute_on_cpu(cpu::ExpertBlock block, const CachedLayer& layer, const uint8_t* slot) {
    cpu::Weights* weights[] = {&block.gate, &block.up, &block.down};
    for (int role = 0; role < cpu::kRoles; ++role) {
        const Matrix& matrix = layer.layout.matrices[role];
        *weights[role] = {
            cpu::find_kernel(matrix.type), slot + matrix.offset, matrix.rows, matrix.columns, matrix.row_bytes, 0};
    }
    std::vector<float> outputs(block.down.rows);
    int32_t id = 0;
    block.vectors = &cpu::vector_ops();
    block.experts = block.slots = 1;
    block.ids = {&id, 0};
    block.outputs = {outputs.data(), 0};
    cpu::ExpertJob job(block, 1);
    std::vector<uint8_t> workspace(job.workspace_bytes(1) + cpu::kCacheLine);
    job.attach(workspace.data() + (cpu::kCacheLine - uintptr_t(workspace.data()) % cpu::kCacheLine));
    job.run(0);
    return outputs;
}

class CudaTier final : public tiers::GpuTier {
public:
    CudaTier(const tiers::Catalog& catalog, const tiers::GpuSettings& settings)
        : catalog_(catalog), files_(catalog_, true), swaps_(settings.swaps) {
        for (const auto& [device, budget] : settings.budgets) {
            Card& card = cards_[device];
            card.device = device;
            fill(card, settings);
            verify(card, settings);
        }
    }

    void begin(int layer, const cpu::ExpertBlock& block, std::vector<int>& routes) override {
        places_.clear();
        const auto card = cards_of_layers_.find(layer);
        if (card == cards_of_layers_.end() || block.gate_bias || block.up_bias || !error_.empty()) return;
        card_ = card->second;
        CachedLayer& cached = card_->layers.at(layer);
        const std::vector<tiers::Swap> swaps = cached.table.begin(routes, block.tokens, swaps_);
        std::vector<Route> hits;
        for (int expert = 0; expert < block.experts; ++expert) {
            const int slot = cached.table.slot_of(expert);
            if (!routes[expert] || slot < 0 || int(hits.size()) + routes[expert] > kMostRoutes) continue;
            routes[expert] = 0;
            for (int place = 0; place < block.tokens * block.slots; ++place) {
                const int token = place / block.slots;
                if (block.ids.at(token)[place % block.slots] != expert) continue;
                hits.push_back({cached.slot(slot), token, 0});
                places_.emplace_back(token, place % block.slots);
            }
        }
        output_rows_ = block.down.rows;
        if (!hits.empty()) on_card([&] { card_->launcher->start(cached, block, hits); });
        card_->copier->add(cached, swaps);
        tiers::count(tiers::kGpuRoutes, hits.size());
        tiers::count(tiers::kGpuSwaps, swaps.size());
        tiers::count(tiers::kGpuBytes, swaps.size() * cached.layout.bytes);
    }

    bool holds(int layer, int expert) const override {
        const auto card = cards_of_layers_.find(layer);
        return card != cards_of_layers_.end() && card->second->layers.at(layer).table.has(expert);
    }

    void finish(const cpu::Rows<float>& results) override {
        if (places_.empty()) return;
        on_card([&] {
            const float* outputs = card_->launcher->finish();
            for (const auto& [token, slot] : places_) {
                std::memcpy(results.at(token, slot), outputs, output_rows_ * sizeof(float));
                outputs += output_rows_;
            }
        });
    }

    std::string error() override {
        for (auto& [device, card] : cards_) {
            if (error_.empty()) error_ = card.copier->error();
        }
        return error_;
    }

private:
    // An exception can't be thrown through ggml's threads, so it is kept for the host to ask about.
    template <class Action>
    void on_card(Action action) {
        try {
            check(cudaSetDevice(card_->device), "select the GPU");
            action();
        } catch (const std::runtime_error& failure) {
            error_ = failure.what();
        }
    }

    void fill(Card& card, const tiers::GpuSettings& settings) {
        check(cudaSetDevice(card.device), "select the GPU");
        size_t total = 0, largest = 0;
        int columns = 0, width = 0, outputs = 0;
        for (const auto& [layer, device] : settings.devices) {
            if (device != card.device) continue;
            const tiers::LayerFiles& files = catalog_.at(layer);
            for (const tiers::Stack& stack : files.stacks) {
                if (has_kernel(stack.type)) continue;
                throw std::runtime_error(std::string("it has no kernel for ") +
                                         ggml::host().type_traits(stack.type)->type_name + " experts");
            }
            cards_of_layers_[layer] = &card;
            total += SlotLayout(files).bytes * files.experts;
            largest = std::max(largest, SlotLayout(files).bytes);
            columns = std::max(columns, files.stacks[cpu::kGate].columns);
            width = std::max(width, files.stacks[cpu::kGate].rows);
            outputs = std::max(outputs, files.stacks[cpu::kDown].rows);
        }
        card.launcher = std::make_unique<Launcher>(columns, width, outputs);
        card.copier = std::make_unique<Copier>(card.device, files_, largest);
        const double share = std::min(1.0, double(settings.budgets.at(card.device)) / double(total));
        for (const auto& [layer, owner] : cards_of_layers_) {
            if (owner != &card) continue;
            const tiers::LayerFiles& files = catalog_.at(layer);
            const int slots = int(share * files.experts);
            if (slots == 0) throw std::runtime_error("the cache is too small to hold an expert of each layer");
            const SlotLayout layout(files);
            CachedLayer made{files, layout, tiers::SlotTable(files.experts, slots),
                             device_memory(slots * layout.bytes)};
            CachedLayer& cached = card.layers.emplace(layer, std::move(made)).first->second;
            card.copier->add(cached, cached.table.fill(settings.profile.at(layer)));
        }
        card.copier->wait();
        if (const std::string failure = card.copier->error(); !failure.empty()) throw std::runtime_error(failure);
    }

    // Runs a real expert of each combination of types on this card and on the CPU.
    void verify(Card& card, const tiers::GpuSettings& settings) {
        std::set<std::vector<ggml::Type>> seen;
        std::minstd_rand generator;
        for (const auto& [number, layer] : card.layers) {
            const Matrix* matrices = layer.layout.matrices;
            if (!seen.insert({matrices[0].type, matrices[1].type, matrices[2].type}).second) continue;
            std::vector<float> input(matrices[cpu::kGate].columns);
            for (float& value : input) value = std::uniform_real_distribution<float>(-1, 1)(generator);
            cpu::ExpertBlock block{};
            block.gating = {1, INFINITY, 0};
            block.tokens = 1;
            block.inputs = {input.data(), 0};
            card.launcher->start(layer, block, {{layer.slot(0), 0, 0}});

            const std::vector<float>& profile = settings.profile.at(number);
            std::vector<uint8_t> slot(layer.layout.bytes);  // slot 0 has the most used expert
            read_expert(files_, layer, int(std::max_element(profile.begin(), profile.end()) - profile.begin()),
                        slot.data());
            const std::vector<float> expected = compute_on_cpu(block, layer, slot.data());
            const float* results = card.launcher->finish();
            double error = 0, size = 0;
            for (size_t row = 0; row < expected.size(); ++row) {
                error += std::pow(double(results[row]) - expected[row], 2);
                size += std::pow(double(expected[row]), 2);
            }
            if (!(error <= kLargestError * kLargestError * size)) {
                throw std::runtime_error("its results differ from the CPU's in layer " + std::to_string(number));
            }
        }
    }

    tiers::Catalog catalog_;
    tiers::Files files_;
    int swaps_;
    std::map<int, Card> cards_;
    std::map<int, Card*> cards_of_layers_;

    Card* card_ = nullptr;                     // of the batch that is under way
    std::vector<std::pair<int, int>> places_;  // the token and slot of each of its routes
    int output_rows_ = 0;
    std::string error_;
};

}  // namespace
}  // namespace strata::cuda

namespace strata::tiers {

std::unique_ptr<GpuTier> open_gpu_tier(const Catalog& catalog, const GpuSettings& settings) {
    return std::make_unique<cuda::CudaTier>(catalog, settings);
}

}  // namespace strata::tiers
