#include "gpu/route_log.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace strata::gpu {
namespace {

constexpr double kNearTie = 0.25;  // of the standard deviation of a token's scores

// The least score that nearly ties with the lowest of the `used` best. Experts of a masked group score -infinity.
double least_near_tie(std::vector<float> scores, int used) {
    double sum = 0, squares = 0, count = 0;
    for (float& score : scores) {
        if (std::isnan(score)) score = -INFINITY;
        if (std::isfinite(score)) sum += score, squares += double(score) * score, ++count;
    }
    std::nth_element(scores.begin(), scores.begin() + used - 1, scores.end(), std::greater<>());
    return scores[used - 1] - kNearTie * std::sqrt(std::max(squares / count - sum * sum / (count * count), 0.0));
}

}  // namespace

void RouteLog::note(const Tensor* ids, const int32_t* packed) {
    if (page_ != kClosed) ids_[{page_, ids->name}].assign(packed, packed + ids->ne[0] * ids->ne[1]);
}

bool RouteLog::has(const Tensor* ids) const {
    if (ids->op != Op::View || ids->src[0]->op != Op::Argsort) return false;
    const auto found = ids_.find({page_, ids->name});
    return found != ids_.end() && int64_t(found->second.size()) == ids->ne[0] * ids->ne[1];
}

void RouteLog::follow(Tensor* ids) const {
    const Tensor* all_scores = ids->src[0]->src[0];
    const int used = int(ids->ne[0]);
    const int32_t* noted = ids_.at({page_, ids->name}).data();
    std::vector<float> scores(all_scores->ne[0]);
    for (int token = 0; token < ids->ne[1]; ++token, noted += used) {
        api().download(all_scores, scores.data(), token * all_scores->nb[1], scores.size() * sizeof(float));
        const double least = least_near_tie(scores, used);
        // The choice of a group can be a near-tie too, and its scores don't show how near.
        const auto is_close = [&](int expert) { return scores[expert] >= least || scores[expert] == -INFINITY; };
        if (std::all_of(noted, noted + used, is_close))
            api().upload(ids, noted, token * ids->nb[1], used * sizeof(int32_t));
    }
}

}  // namespace strata::gpu
