// The part of CUDA's driver API that Strata calls. It is found by name at run time, so that a build needs none of
// NVIDIA's headers or libraries. tests/cuda/api_check.cpp compares it with the real header.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUgraph_st;
struct CUgraphExec_st;
struct CUmod_st;
struct CUstream_st;

namespace strata::cuda {

using Result = int;
using Device = int;
using Address = unsigned long long;
using Context = CUctx_st*;
using Event = CUevent_st*;
using Function = CUfunc_st*;
using Graph = CUgraph_st*;
using GraphInstance = CUgraphExec_st*;
using Module = CUmod_st*;
using Stream = CUstream_st*;

constexpr Result kSuccess = 0, kOutOfMemory = 2, kNotReady = 600;
constexpr int kHasUnifiedAddressing = 41, kMajorCapability = 75, kHasMemoryPools = 115;  // a device's attributes
constexpr int kDeviceOrdinal = 9;                                                        // a pointer's
constexpr int kRelaxedCapture = 2;
constexpr unsigned kBlockingEvent = 1, kUntimedEvent = 2;
constexpr unsigned kPortable = 1, kMapped = 2;  // of pinned memory

// Each is the name that the driver exports, and its parameters.
#define STRATA_CUDA_FUNCTIONS(X)                                                                                      \
    X(cuGetErrorString, Result, const char**)                                                                         \
    X(cuPointerGetAttribute, void*, int, Address)                                                                     \
    X(cuDeviceGet, Device*, int)                                                                                      \
    X(cuDeviceGetAttribute, int*, int, Device)                                                                        \
    X(cuDevicePrimaryCtxRetain, Context*, Device)                                                                     \
    X(cuDevicePrimaryCtxRelease_v2, Device)                                                                           \
    X(cuCtxGetCurrent, Context*)                                                                                      \
    X(cuCtxSetCurrent, Context)                                                                                       \
    X(cuModuleLoadData, Module*, const void*)                                                                         \
    X(cuModuleGetFunction, Function*, Module, const char*)                                                            \
    X(cuModuleUnload, Module)                                                                                         \
    X(cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, void**, \
      void**)                                                                                                         \
    X(cuStreamQuery, Stream)                                                                                          \
    X(cuStreamBeginCapture_v2, Stream, int)                                                                           \
    X(cuStreamEndCapture, Stream, Graph*)                                                                             \
    X(cuEventCreate, Event*, unsigned)                                                                                \
    X(cuEventRecord, Event, Stream)                                                                                   \
    X(cuEventSynchronize, Event)                                                                                      \
    X(cuEventDestroy_v2, Event)                                                                                       \
    X(cuGraphInstantiateWithFlags, GraphInstance*, Graph, unsigned long long)                                         \
    X(cuGraphLaunch, GraphInstance, Stream)                                                                           \
    X(cuGraphDestroy, Graph)                                                                                          \
    X(cuGraphExecDestroy, GraphInstance)                                                                              \
    X(cuMemHostRegister_v2, void*, size_t, unsigned)                                                                  \
    X(cuMemHostGetDevicePointer_v2, Address*, void*, unsigned)                                                        \
    X(cuMemHostUnregister, void*)

struct Api {
#define STRATA_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
    STRATA_CUDA_FUNCTIONS(STRATA_DECLARE)
#undef STRATA_DECLARE
};

// The functions of the driver that ggml has started. Throws std::runtime_error if it or one of them is missing.
const Api& api();

// Throws std::runtime_error unless the call succeeded. `purpose` completes "CUDA failed to".
void check(Result status, const char* purpose);

}  // namespace strata::cuda
