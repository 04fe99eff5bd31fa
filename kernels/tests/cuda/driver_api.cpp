// The driver's API, as Strata calls it. It is stricter than CUDA: a thread has no context until it selects one.
#include <elf.h>

#include <atomic>
#include <cstring>
#include <map>

#include "stub.h"

using namespace stub;

struct CUctx_st {
    std::atomic<int> holds{0};
};

struct CUfunc_st {
    std::string name;
    Binder bind;
};

struct CUmod_st {
    std::string image;
    bool is_ptx;
    std::map<std::string, CUfunc_st> functions;
};

namespace {

CUctx_st primary;
thread_local CUcontext current = nullptr;

// A call without a context is a fault even where Strata ignores the result.
CUresult in_context(const std::function<cudaError_t()>& call) {
    if (current != &primary || primary.holds <= 0) die("the driver was called with no context");
    return as_driver(call);
}

// Empty unless it is machine code that an sm_89 card runs.
std::string fitting_code(const void* image) {
    const auto& header = *static_cast<const Elf64_Ehdr*>(image);
    const int architecture = (header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0)) & 0xFF;
    if (header.e_machine != EM_CUDA || architecture < 80 || architecture > 89 || has_fault("cubin")) return "";
    return {static_cast<const char*>(image), header.e_shoff};
}

}  // namespace

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    return ++primary.holds, *context = &primary, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return --primary.holds, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) die("pointer attribute %d is not modelled", attribute);
    if (place_of(reinterpret_cast<void*>(address)) == Place::Pageable) return CUDA_ERROR_INVALID_VALUE;
    return *static_cast<int*>(value) = 0, CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return in_context([&] {
        const char* text = static_cast<const char*>(image);
        const bool is_ptx = std::strncmp(text, ELFMAG, SELFMAG) != 0;
        const std::string code = is_ptx ? text : fitting_code(image);
        if (code.empty()) return cudaErrorNoKernelImageForDevice;
        trace("load %s", is_ptx ? "PTX" : "machine code");
        return *module = new CUmod_st{code, is_ptx, {}}, cudaSuccess;
    });
}

CUresult cuModuleUnload(CUmodule module) {
    return in_context([&] { return delete module, cudaSuccess; });
}

// The kernel must be in the image, though what runs is its source.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return in_context([&] {
        const std::string entry =
            module->is_ptx ? ".entry " + std::string(name) + '(' : ".text." + std::string(name) + '\0';
        if (module->image.find(entry) == std::string::npos || !binder_for(name)) return cudaErrorSymbolNotFound;
        if (setting("STUB_CUDA_LOAD_WAITS", 1)) drain_all();
        return *function = &(module->functions[name] = {name, binder_for(name)}), cudaSuccess;
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned rows, unsigned planes, unsigned threads,
                        unsigned thread_rows, unsigned thread_planes, unsigned shared, CUstream stream,
                        void** arguments, void** extra) {
    if (rows * planes * thread_rows * thread_planes != 1 || shared || extra) die("such a launch is not modelled");
    return in_context([&] {
        trace("launch %s %ux1x1", function->name.c_str(), blocks);
        if (blocks - 1 >= INT32_MAX || threads - 1 >= 1024) return fail(cudaErrorInvalidValue, function->name.c_str());
        return enqueue(stream, {Work::Kernel, function->bind(arguments)});
    });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* start, unsigned) {
    return in_context([&] {
        return *address = CUdeviceptr(start), place_of(start) == Place::Pinned ? cudaSuccess : cudaErrorInvalidValue;
    });
}

// The rest are the runtime's, by another name.
#define FORWARD(name, parameters, call)          \
    CUresult name parameters {                   \
        return in_context([&] { return call; }); \
    }

// clang-format off
FORWARD(cuMemHostRegister, (void* start, size_t bytes, unsigned flags), cudaHostRegister(start, bytes, flags))
FORWARD(cuMemHostUnregister, (void* start), cudaHostUnregister(start))
FORWARD(cuStreamQuery, (CUstream stream), cudaStreamQuery(stream))
FORWARD(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode),
        cudaStreamBeginCapture(stream, cudaStreamCaptureMode(mode)))
FORWARD(cuStreamEndCapture, (CUstream stream, CUgraph* graph), cudaStreamEndCapture(stream, graph))
FORWARD(cuEventCreate, (CUevent* event, unsigned flags), cudaEventCreateWithFlags(event, flags))
FORWARD(cuEventRecord, (CUevent event, CUstream stream), cudaEventRecord(event, stream))
FORWARD(cuEventSynchronize, (CUevent event), cudaEventSynchronize(event))
FORWARD(cuEventDestroy, (CUevent event), cudaEventDestroy(event))
FORWARD(cuGraphInstantiateWithFlags, (CUgraphExec* instance, CUgraph graph, unsigned long long flags),
        cudaGraphInstantiateWithFlags(instance, graph, flags))
FORWARD(cuGraphLaunch, (CUgraphExec instance, CUstream stream), cudaGraphLaunch(instance, stream))
FORWARD(cuGraphDestroy, (CUgraph graph), cudaGraphDestroy(graph))
FORWARD(cuGraphExecDestroy, (CUgraphExec instance), cudaGraphExecDestroy(instance))
// clang-format on
