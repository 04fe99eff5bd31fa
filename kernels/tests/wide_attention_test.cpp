// The attention kernels as they are built for AVX-512, with its instructions emulated.
#include "cpu/attention_tile.h"

namespace strata::tests {
extern const cpu::AttentionKernels* const kEmulatedWideAttention;
}

#if defined(__x86_64__) && !defined(__clang__)  // the pragmas are GCC's

#pragma GCC target("avx2,fma,f16c")
#define STRATA_ISA emulated_wide
#define STRATA_WIDE
#include "cpu/x86/simd.h"
#include "tests/emulated_wide.h"

// Unrolled, they would take far longer to compile than to test.
#undef STRATA_UNROLL
#define STRATA_UNROLL STRATA_NO_UNROLL
#include "cpu/x86/attention.h"

const strata::cpu::AttentionKernels* const strata::tests::kEmulatedWideAttention =
    &strata::cpu::emulated_wide::lanes::kAttentionKernels;

#else

const strata::cpu::AttentionKernels* const strata::tests::kEmulatedWideAttention = nullptr;

#endif
