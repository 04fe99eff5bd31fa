// The entry points of the code built for AVX2, FMA and F16C. Call them only on a processor that has all three.
#pragma once

#include "cpu/kernel.h"

namespace strata::cpu::avx2 {

// Replaces the entries of `table`, which is indexed by type, that have an AVX2 kernel.
void install_kernels(Kernel* table);

extern const VectorOps kVectorOps;

}  // namespace strata::cpu::avx2
