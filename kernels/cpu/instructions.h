// Which of the kernels that were built this processor can run.
#pragma once

#include "cpu/kernel.h"

namespace strata::cpu {

struct KernelSet {
    void (*install)(Kernel* table);  // replaces the entries, which are indexed by type, that it has a kernel for
    VectorOps vectors;
};

// Null for the portable kernels, and for instructions that are not usable.
const KernelSet* kernel_set(Instructions instructions);

}  // namespace strata::cpu
