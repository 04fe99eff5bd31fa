#define STRATA_ISA avx_vnni
#define STRATA_DOT _mm256_dpbusd_avx_epi32
#include "cpu/x86/install.h"
