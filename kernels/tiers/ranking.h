// Which of a layer's experts are worth keeping: each use counts for less as it ages, so recency and frequency both
// tell.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace strata::tiers {

class Ranking {
public:
    explicit Ranking(int experts) : scores_(experts) {}

    float score(int expert) const { return scores_[expert] / unit_; }

    // The same experts, with the highest score first.
    std::vector<int> sorted(std::vector<int> experts) const {
        std::stable_sort(experts.begin(), experts.end(),
                         [this](int one, int other) { return scores_[one] > scores_[other]; });
        return experts;
    }

    // Ages every score by a batch of `tokens`. Growing the unit does that without touching them.
    void age(int tokens) {
        unit_ *= std::exp2(std::min(tokens, kLongestBatch) / kHalfLife);
        if (unit_ < 1e12f) return;
        for (float& score : scores_) score /= unit_;
        unit_ = 1;
    }

    // A whole prompt counts for no more than its last few tokens would.
    void use(int expert, float routes, int tokens) {
        scores_[expert] += unit_ * routes * std::min(1.0f, float(kLongestBatch) / tokens);
    }

    // Starts from a count for each expert, and returns the experts with the most used first. A profile counts for no
    // more than one recent use: busy experts differ from task to task.
    std::vector<int> seed(const std::vector<float>& profile) {
        std::vector<int> order(profile.size());
        std::iota(order.begin(), order.end(), 0);
        std::stable_sort(order.begin(), order.end(), [&](int one, int other) { return profile[one] > profile[other]; });
        const float most = std::max(profile[order[0]], 1.0f);
        for (const int expert : order) use(expert, std::max(profile[expert], 0.0f) / most, 1);
        return order;
    }

private:
    static constexpr float kHalfLife = 24;  // tokens
    static constexpr int kLongestBatch = 16;

    std::vector<float> scores_;
    float unit_ = 1;
};

}  // namespace strata::tiers
