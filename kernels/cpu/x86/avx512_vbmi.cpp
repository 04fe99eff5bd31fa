#define STRATA_ISA avx512_vbmi
#define STRATA_DOT _mm256_dpbusd_epi32
#define STRATA_WIDE
#define STRATA_PERMUTES
#include "cpu/x86/grid_formats.h"
#include "cpu/x86/kernels.h"
#include "cpu/x86/panel.h"

namespace strata::cpu::avx512_vbmi {

Codebooks codebooks;

void replace_grid_kernels(Kernel* table) {
    read_codebooks(codebooks);
    table[size_t(ggml::Type::IQ3_S)].multiply = multiply<IQ3_S>;
    table[size_t(ggml::Type::IQ3_XXS)].multiply = multiply<IQ3_XXS>;
    table[size_t(ggml::Type::IQ2_S)].multiply = multiply<IQ2_S>;
    table[size_t(ggml::Type::IQ2_XS)].multiply = multiply<IQ2_XS>;
    table[size_t(ggml::Type::IQ2_XXS)].multiply = multiply<IQ2_XXS>;
}

}  // namespace strata::cpu::avx512_vbmi
