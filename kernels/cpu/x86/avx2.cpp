#define STRATA_ISA avx2
#include "cpu/x86/install.h"
