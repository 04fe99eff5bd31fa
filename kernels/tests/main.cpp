// kernel_tests LIBGGML kernels|tiers
#include "tests/support.h"

#ifdef _WIN32
#include <windows.h>
static bool load(const char* path) { return LoadLibraryExA(path, nullptr, LOAD_WITH_ALTERED_SEARCH_PATH); }
#else
#include <dlfcn.h>
static bool load(const char* path) { return dlopen(path, RTLD_NOW | RTLD_GLOBAL); }
#endif

int main(int count, char** arguments) {
    using namespace strata;
    if (count != 3 || !load(arguments[1]) || !ggml::host().problem.empty()) {
        std::printf("usage: kernel_tests LIBGGML kernels|tiers\n%s\n", ggml::host().problem.c_str());
        return 2;
    }
    if (std::string(arguments[2]) == "tiers") {
        tests::test_tiers();
        tests::test_claims();
        tests::test_sequence();
    } else {
        const cpu::AttentionKernels* tested = nullptr;  // the portable set has none, and VBMI's are AVX-512's
        for (int level = 0; level < int(cpu::Instructions::Count); ++level) {
            const auto instructions = cpu::Instructions(level);
            if (!cpu::is_usable(instructions)) continue;
            std::printf("Testing %s\n", cpu::describe(instructions));
            tests::test_products(instructions);
            tests::test_experts(instructions);
            const cpu::AttentionKernels* attention = cpu::vector_ops(instructions).attention;
            if (attention != tested) tests::test_attention(*attention);
            tested = attention;
            tests::test_sparse_attention(instructions);
            tests::test_delta_net(instructions);
        }
        const bool is_narrow = cpu::is_usable(cpu::Instructions::Avx2) && !cpu::is_usable(cpu::Instructions::Avx512);
        if (tests::kEmulatedWideAttention && is_narrow) {
            std::printf("Testing emulated AVX-512 attention\n");
            tests::test_attention(*tests::kEmulatedWideAttention);
        }
    }
    std::printf("%d checks hold, %d do not\n", tests::passed, tests::failed);
    return tests::failed != 0;
}
