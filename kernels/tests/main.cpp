// kernel_tests LIBGGML kernels|tiers
#include <dlfcn.h>

#include <set>

#include "tests/support.h"

int main(int count, char** arguments) {
    using namespace strata;
    if (count != 3 || !dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL) || !ggml::host().problem.empty()) {
        std::printf("usage: kernel_tests LIBGGML kernels|tiers\n%s\n", ggml::host().problem.c_str());
        return 2;
    }
    if (std::string(arguments[2]) == "tiers") {
        tests::test_tiers();
        tests::test_claims();
    } else {
        for (const auto instructions : std::set{cpu::Instructions::Portable, cpu::best_instructions()}) {
            tests::test_products(instructions);
            tests::test_experts(instructions);
            tests::test_attention(instructions);
        }
    }
    std::printf("%d checks hold, %d do not\n", tests::passed, tests::failed);
    return tests::failed != 0;
}
