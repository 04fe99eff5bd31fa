// The entry points of this folder, which is built once for each instruction set. Call one only on a processor that
// has its instructions.
#pragma once

#include "cpu/kernel.h"

namespace strata::cpu {

// With FMA and F16C.
namespace avx2 {

// Replaces the entries of `table`, which is indexed by type, that have a kernel here.
void install_kernels(Kernel* table);
extern const VectorOps kVectorOps;

}  // namespace avx2

// F, BW, DQ, VL and VNNI.
namespace avx512 {

void install_kernels(Kernel* table);
extern const VectorOps kVectorOps;

}  // namespace avx512

}  // namespace strata::cpu
