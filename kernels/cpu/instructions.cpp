#include "cpu/instructions.h"

#include <array>

#ifdef STRATA_HAS_AVX2
#include "cpu/x86/kernels.h"
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif

namespace strata::cpu {
namespace {

using Sets = std::array<const KernelSet*, size_t(Instructions::Count)>;

#ifdef STRATA_HAS_AVX2

struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;

    Leaf(int number, int part) {
#ifdef _MSC_VER
        int registers[4];
        __cpuidex(registers, number, part);
        a = registers[0], b = registers[1], c = registers[2], d = registers[3];
#else
        __get_cpuid_count(number, part, &a, &b, &c, &d);
#endif
    }
};

// The kinds of register that the operating system saves for each thread.
uint64_t saved_registers() {
    if (!(Leaf(1, 0).c >> 27 & 1)) return 0;
#ifdef _MSC_VER
    return _xgetbv(0);
#else
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

// Not by __builtin_cpu_supports, which finds nothing in a library that Zig has linked.
Sets find_sets() {
    constexpr unsigned kFmaAndF16c = 1u << 12 | 1u << 29;
    constexpr unsigned kAvx512Parts = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;  // F, DQ, BW and VL
    const Leaf basic(1, 0), extended(7, 0);
    const uint64_t saved = saved_registers();
    const bool has_avx2 = (saved & 6) == 6 && (extended.b >> 5 & 1);
    [[maybe_unused]] const bool has_avx512 =
        (saved & 0xe0) == 0xe0 && (extended.b & kAvx512Parts) == kAvx512Parts && (extended.c >> 11 & 1);
    Sets sets{};
    if (!has_avx2 || (basic.c & kFmaAndF16c) != kFmaAndF16c) return sets;
    sets[size_t(Instructions::Avx2)] = &avx2::kKernelSet;
#ifdef STRATA_HAS_AVX_VNNI
    if (Leaf(7, 1).a >> 4 & 1) sets[size_t(Instructions::AvxVnni)] = &avx_vnni::kKernelSet;
#endif
#ifdef STRATA_HAS_AVX512
    if (has_avx512) sets[size_t(Instructions::Avx512)] = &avx512::kKernelSet;
    if (has_avx512 && (extended.c >> 1 & 1)) {
        const auto install = [](Kernel* table) {
            avx512::kKernelSet.install(table);
            avx512_vbmi::replace_grid_kernels(table);
        };
        static const KernelSet with_vbmi{install, avx512::kKernelSet.vectors};
        sets[size_t(Instructions::Avx512Vbmi)] = &with_vbmi;
    }
#endif
    return sets;
}

#else

Sets find_sets() { return {}; }

#endif

}  // namespace

const KernelSet* kernel_set(Instructions instructions) {
    static const Sets sets = find_sets();
    return sets[size_t(instructions)];
}

bool is_usable(Instructions instructions) { return instructions == Instructions::Portable || kernel_set(instructions); }

Instructions best_instructions() {
    static const Instructions best = [] {
        int level = int(Instructions::Count) - 1;
        while (!is_usable(Instructions(level))) --level;
        return Instructions(level);
    }();
    return best;
}

const char* describe(Instructions instructions) {
    return std::array{"ggml's dot products", "AVX2 kernels", "AVX-VNNI kernels", "AVX-512 kernels",
                      "AVX-512 kernels with VBMI"}[size_t(instructions)];
}

}  // namespace strata::cpu
