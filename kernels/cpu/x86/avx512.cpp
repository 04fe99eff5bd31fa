#define STRATA_ISA avx512
#define STRATA_DOT _mm256_dpbusd_epi32
#define STRATA_WIDE
#include "cpu/x86/install.h"
