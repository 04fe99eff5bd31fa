// Compiles only if cuda/api.h agrees with NVIDIA's own header.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "cuda/api.h"

using namespace strata::cuda;

// A function's type, with int for each of its enumerations.
template <class Type>
using Plain = std::conditional_t<std::is_enum_v<Type> && sizeof(Type) == sizeof(int), int, Type>;
template <class Returned, class... Parameters>
auto plain(Returned (*)(Parameters...)) -> Plain<Returned> (*)(Plain<Parameters>...);

// The header renames a function that has a later version, and a name that it would rename is an outdated one.
#define EXPANDED(name) #name
#define SAME_FUNCTION(name, ...)                                     \
    static_assert(std::string_view(#name) == EXPANDED(name), #name); \
    static_assert(std::is_same_v<decltype(plain(&::name)), Result (*)(__VA_ARGS__)>, #name);
STRATA_CUDA_FUNCTIONS(SAME_FUNCTION)

#define SAME(mine, theirs) static_assert(int(mine) == int(theirs))

// clang-format off
SAME(kSuccess, CUDA_SUCCESS); SAME(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY); SAME(kNotReady, CUDA_ERROR_NOT_READY);
SAME(kHasUnifiedAddressing, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
SAME(kMajorCapability, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(kHasMemoryPools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
SAME(kDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL); SAME(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(kBlockingEvent, CU_EVENT_BLOCKING_SYNC); SAME(kUntimedEvent, CU_EVENT_DISABLE_TIMING);
SAME(kPortable, CU_MEMHOSTREGISTER_PORTABLE); SAME(kMapped, CU_MEMHOSTREGISTER_DEVICEMAP);
// clang-format on
