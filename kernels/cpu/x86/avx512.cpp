#define STRATA_ISA avx512
#define STRATA_VNNI
#include "cpu/x86/install.h"
