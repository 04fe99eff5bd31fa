// Stands in for cuda/ in a build without the CUDA toolkit.
#include <stdexcept>

#include "tiers/gpu_tier.h"

namespace strata::tiers {

std::unique_ptr<GpuTier> open_gpu_tier(const Catalog&, const GpuSettings&) {
    throw std::runtime_error("Strata's kernels were built without CUDA");
}

}  // namespace strata::tiers
