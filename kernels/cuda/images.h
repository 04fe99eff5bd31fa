// What kernels.cu compiles to. compile.py writes the definitions.
#pragma once

namespace strata::cuda {

// For any GPU of that major compute capability. Null if the compiler didn't know it.
const void* machine_code(int generation);

// For any GPU from Turing on, given a driver that is no older than the compiler.
const void* ptx();

}  // namespace strata::cuda
