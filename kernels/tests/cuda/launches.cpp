// ggml's kernel launches, which are checked and counted, and not run. A call to cuBLAS counts as one launch.
#include <cxxabi.h>

#include <atomic>
#include <unordered_map>
#include <utility>

#include "stub.h"

using namespace stub;

namespace {

struct Function {
    std::string name;
    size_t most_shared = 48 << 10;
    std::atomic<bool> is_loaded = false;
};

struct Configuration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

thread_local Configuration pushed;

// Filled while libraries load, before any launch.
std::unordered_map<const void*, Function>& functions() {
    static auto& all = *new std::unordered_map<const void*, Function>;
    return all;
}

// CUDA loads a kernel at its first use, and may wait for the whole device to do so.
void load(Function& function) {
    static const bool waits = setting("STUB_CUDA_LOAD_WAITS", 1);
    if (!function.is_loaded.exchange(true) && waits) drain_all();
}

cudaError_t multiply(void* handle, const char* name) {
    trace("launch %s", name);
    return enqueue(*static_cast<cudaStream_t*>(handle), {Work::Kernel, {}});
}

}  // namespace

cudaError_t cudaLaunchKernel(const void* entry, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t stream) {
    const auto found = functions().find(entry);
    if (found == functions().end()) return fail(cudaErrorInvalidDeviceFunction, __func__);
    Function& function = found->second;
    trace("launch %.120s %ux%ux%u", function.name.c_str(), grid.x, grid.y, grid.z);
    const size_t threads = size_t(block.x) * block.y * block.z;
    const bool fits =
        grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535 && threads - 1 < 1024 && block.z <= 64;
    if (!fits) return fail(cudaErrorInvalidConfiguration, function.name.c_str());
    if (shared > function.most_shared) return fail(cudaErrorInvalidValue, function.name.c_str());
    load(function);
    return enqueue(stream, {Work::Kernel, {}});
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* entry, void** arguments) {
    return cudaLaunchKernel(entry, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* entry, dim3 grid, dim3 block, void** arguments, size_t shared,
                                        cudaStream_t stream) {
    return cudaLaunchKernel(entry, grid, block, arguments, shared, stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* entry) {
    if (!functions().count(entry)) return fail(cudaErrorInvalidDeviceFunction, __func__);
    load(functions().at(entry));
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = 89;
    attributes->maxThreadsPerBlock = 1024;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* entry, cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    if (value > 99 << 10) return fail(cudaErrorInvalidValue, __func__);
    return functions().at(entry).most_shared = value, cudaSuccess;
}

// A guess: with no device code, a kernel's registers are unknown.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int threads, size_t shared,
                                                                   unsigned) {
    return *blocks = std::max(1, std::min({4, 1536 / threads, int((100 << 10) / (shared + 1024))})), cudaSuccess;
}

// What nvcc's generated code calls.
extern "C" {

void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void** handle) { delete handle; }
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void**, const char* entry, char*, const char* mangled) {
    Function& function = functions()[entry];
    char* plain = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
    function.name = plain ? plain : mangled;
    free(plain);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    return pushed = {grid, block, shared, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* entry) { return *handle = entry, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* entry, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
    return cudaLaunchKernel(entry, grid, block, arguments, shared, stream);
}

// A cuBLAS handle is only its stream. Arguments that are not read are not declared.
int cublasCreate_v2(void** handle) { return *handle = new cudaStream_t(), 0; }
int cublasDestroy_v2(cudaStream_t* handle) { return delete handle, 0; }
int cublasSetStream_v2(cudaStream_t* handle, cudaStream_t stream) { return *handle = stream, 0; }
int cublasSetMathMode() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
const char* cublasGetStatusString(int status) { return cudaGetErrorString(cudaError_t(status)); }

#define PRODUCT(name) \
    int name(void* handle) { return multiply(handle, #name); }
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmBatchedEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmBatched)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasStrsmBatched)
}
