// The entry points of this folder, which is built once for each instruction set. Call one only on a processor that
// has its instructions.
#pragma once

#include "cpu/instructions.h"

namespace strata::cpu {

// With FMA and F16C.
namespace avx2 {
extern const KernelSet kKernelSet;
}

// AVX2 with VNNI's products at 256 bits.
namespace avx_vnni {
extern const KernelSet kKernelSet;
}

// F, BW, DQ, VL and VNNI.
namespace avx512 {
extern const KernelSet kKernelSet;
}

// The same with VBMI. It improves on a table that has the AVX-512 kernels.
namespace avx512_vbmi {
void replace_grid_kernels(Kernel* table);
}

}  // namespace strata::cpu
