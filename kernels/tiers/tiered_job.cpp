#include "tiers/tiered_job.h"

#include <cstring>
#include <numeric>

#include "tiers/counters.h"

namespace strata::tiers {

TieredJob::TieredJob(const cpu::ExpertBlock& block, int layer, const Tiers& tiers, int threads)
    : block_(block),
      layer_(layer),
      tiers_(tiers),
      disk_(*tiers.disk),
      divided_(block.tokens <= kMostDividedTokens),
      ids_(block.tokens * block.slots),
      weights_(ids_.size()),
      routes_(block.experts),
      results_(shared_.add(divided_ ? ids_.size() * block.down.rows * sizeof(float) : 0)) {
    for (int wave = 0; wave < (divided_ ? kWaves : 1); ++wave) {
        cpu::ExpertBlock part = block;
        part.source = &disk_;
        if (divided_) {
            wave_ids_[wave].resize(ids_.size());
            part.ids = {wave_ids_[wave].data(), block.slots * sizeof(int32_t)};
            part.router_weights = {};
            part.counts = part.unrouted_count = nullptr;
            part.keeps_unrouted = true;
        }
        wave_workspaces_[wave] = shared_.add(waves_[wave].emplace(part, threads).workspace_bytes(threads));
    }
}

void TieredJob::divide() {
    const size_t row_bytes = block_.down.rows * sizeof(float);
    for (size_t route = 0; route < ids_.size(); ++route) {
        const int token = int(route) / block_.slots, slot = int(route) % block_.slots, id = block_.ids.at(token)[slot];
        ids_[route] = id >= 0 && id < block_.experts ? id : -1;
        weights_[route] = block_.router_weights ? *block_.router_weights.at(token, slot) : 1;
        if (ids_[route] >= 0) ++routes_[id];
        std::atomic<uint64_t>* counter = ids_[route] < 0 ? block_.unrouted_count
                                         : block_.counts ? block_.counts + id
                                                         : nullptr;
        if (divided_ && counter) counter->fetch_add(1, std::memory_order_relaxed);
    }
    disk_.begin(layer_, routes_, block_.tokens, block_.slots, block_.up ? kAllRoles : 1 << block_.down.role);
    if (!divided_) disk_.fetch();
    for (int wave = 0; wave < kWaves && waves_[wave]; ++wave) {
        waves_[wave]->attach(shared(wave_workspaces_[wave]));
        if (!divided_) return;
        waves_[wave]->redirect({shared(results_), block_.slots * row_bytes, row_bytes});
        for (size_t route = 0; route < ids_.size(); ++route) {
            const int id = ids_[route];
            const bool in_wave = id >= 0 && disk_.is_at_hand(id) == (wave == kAtHand);
            wave_ids_[wave][route] = in_wave ? id : -1;
        }
    }
}

void TieredJob::read() {
    disk_.fetch();
    const int next = disk_.layer_after(layer_), depth = disk_.forecast_depth();
    const auto router = tiers_.routers.find(next);
    if (!depth || !block_.up || router == tiers_.routers.end()) return;
    if (!router->second.takes(block_.up.columns, disk_.experts_in(next))) return;
    const auto norm = tiers_.input_norms.find(layer_);
    const float* factors = norm == tiers_.input_norms.end() ? nullptr : norm->second;
    disk_.read_ahead(next, router->second.guesses(block_.inputs, factors, block_.tokens, depth, block_.slots));
}

void TieredJob::combine(int token) {
    const int rows = block_.down.rows, first = token * block_.slots;
    std::vector<int> order(block_.slots);
    std::iota(order.begin(), order.end(), first);
    std::stable_sort(order.begin(), order.end(), [this](int left, int right) { return ids_[left] < ids_[right]; });
    if (block_.router_weights && !block_.keeps_unrouted) std::fill_n(block_.outputs.at(token), rows, 0.0f);
    for (const int route : order) {
        float* result = shared<float>(results_) + size_t(route) * rows;
        if (ids_[route] < 0) {
            if (block_.router_weights || block_.keeps_unrouted) continue;
            std::fill_n(result, rows, 0.0f);
        }
        if (block_.router_weights) {
            block_.vectors->add_scaled(block_.outputs.at(token), result, rows, weights_[route]);
        } else {
            std::memcpy(block_.outputs.at(token, route - first), result, rows * sizeof(float));
        }
    }
}

void TieredJob::run(int thread) {
    dividing_.run_and_wait(1, [this](int) { divide(); });
    if (divided_) reading_.run(1, [this](int) { read(); });
    waves_[kAtHand]->run(thread);
    if (!divided_) return;
    reading_.wait(1);
    waves_[kArriving]->run(thread);
    for (auto& wave : waves_) wave->wait();
    combining_.run(block_.tokens, [this](int token) { combine(token); });
}

}  // namespace strata::tiers
