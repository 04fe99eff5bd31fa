// Makes the test device a backend that ggml can load.
#include "ggml/export.h"
#include "tests/gpu/device.h"

STRATA_EXPORT strata::ggml::Registry* ggml_backend_init() { return strata::tests::gpu_registry(); }
