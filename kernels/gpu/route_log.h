// Lets the self-check's plain path break a router's near-ties as the engine's run did.
//
// Rounding alone can send a token to another expert, and its logits then differ as if it were wrong. With the same
// routes on both paths, every single token must agree. Nothing but the self-check uses this.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "gpu/abi.h"

namespace strata::gpu {

class RouteLog {
public:
    static constexpr int kClosed = -1;

    // Each batch has a page, which the engine writes and the plain path then reads.
    void turn_to(int page) { page_ = page; }

    // `packed` has the values of the tensor `ids`.
    void note(const Tensor* ids, const int32_t* packed);

    bool has(const Tensor* ids) const;

    // `ids` has just been computed. Gives each token the noted experts, if its own router rates all of them nearly as
    // high as those that it chose.
    void follow(Tensor* ids) const;

private:
    int page_ = kClosed;
    std::map<std::pair<int, std::string>, std::vector<int32_t>> ids_;  // by page and tensor name
};

}  // namespace strata::gpu
