// Compiles only if gpu/abi.h and the test device agree with ggml's own headers. "cuda_context.h" is the start of
// ggml_backend_cuda_context, which the test cuts from ggml-cuda/common.cuh.
#include "cuda/ggml_stream.h"
#include "ggml-backend-impl.h"
#include "ggml-cuda.h"
#include "gpu/abi.h"
#include "tests/gpu/entries.h"

using cudaEvent_t = struct CUevent_st*;
using cudaStream_t = struct CUstream_st*;
#include "cuda_context.h"

using namespace strata::gpu;
using namespace strata::tests;
using strata::cuda::kMostDevices, strata::cuda::kStreamsPerDevice;

#define SAME(mine, theirs) static_assert(int(mine) == int(theirs))
#define SAME_AT(mine, field, theirs, their_field)                          \
    static_assert(offsetof(mine, field) == offsetof(theirs, their_field)); \
    static_assert(sizeof(mine::field) == sizeof(theirs::their_field))
#define ENTRY(mine, table, index, theirs, field) \
    static_assert(offsetof(mine, table) + index * sizeof(void*) == offsetof(theirs, iface.field))

// clang-format off
SAME(kByteType, GGML_TYPE_I8); SAME(kFailed, GGML_STATUS_FAILED); SAME(kErrorLevel, GGML_LOG_LEVEL_ERROR);
SAME(kWarningLevel, GGML_LOG_LEVEL_WARN);
SAME_AT(Feature, name, ggml_backend_feature, name); SAME_AT(Feature, value, ggml_backend_feature, value);
SAME(Usage::Weights, GGML_BACKEND_BUFFER_USAGE_WEIGHTS); SAME(Usage::Compute, GGML_BACKEND_BUFFER_USAGE_COMPUTE);
SAME_AT(Event, device, ggml_backend_event, device); SAME_AT(Event, context, ggml_backend_event, context);
SAME_AT(OptimizeParameters, keep_until, ggml_backend_graph_optimize_params, add_alloc_dep);
SAME_AT(OptimizeParameters, data, ggml_backend_graph_optimize_params, user_data);

using Context = ggml_backend_cuda_context;
static_assert(offsetof(Context, device) == 0 && offsetof(Context, name) == sizeof(void*));
static_assert(offsetof(Context, streams) == sizeof(void*) + sizeof(std::string) + sizeof(void*));
static_assert(std::is_same_v<decltype(Context::streams), cudaStream_t[kMostDevices][kStreamsPerDevice]>);

#define TRANSFER(index, field) ENTRY(Backend, transfers_and_plans, index, ggml_backend, field)
TRANSFER(kUploadEntry, set_tensor_async); TRANSFER(kDownloadEntry, get_tensor_async);
TRANSFER(kSynchronizeEntry, synchronize);
#define BACKEND(index, field) ENTRY(Backend, events_and_optimizer, index, ggml_backend, field)
BACKEND(kRecordEntry, event_record); BACKEND(kWaitEntry, event_wait); BACKEND(kOptimizeEntry, graph_optimize);
#define EVENT(index, field) ENTRY(Device, events, index, ggml_backend_device, field)
EVENT(kNewEventEntry, event_new); EVENT(kFreeEventEntry, event_free); EVENT(kAwaitEntry, event_synchronize);
ENTRY(BufferType, sizing, kMaxSizeEntry, ggml_backend_buffer_type, get_max_size);
ENTRY(Buffer, functions, kFreeEntry, ggml_backend_buffer, free_buffer);
SAME_AT(BufferType, context, ggml_backend_buffer_type, context); SAME_AT(Device, context, ggml_backend_device, context);
// clang-format on
