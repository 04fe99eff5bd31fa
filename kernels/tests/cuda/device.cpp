// The card's description, its errors, and the counters.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

#include "stub.h"

namespace stub {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

std::string report_path(const char* suffix) {
    const char* folder = getenv("STUB_CUDA_REPORTS");
    return folder ? std::string(folder) + "/" + std::to_string(getpid()) + suffix : "";
}

int64_t* map_counters() {
    const size_t bytes = size_t(Counter::end) * sizeof(int64_t);
    const int file = open(report_path(".counters").c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (file < 0 || ftruncate(file, bytes)) return new int64_t[size_t(Counter::end)]();
#define STUB_NAME(name) #name " "
    std::ofstream(report_path(".names")) << STUB_COUNTERS(STUB_NAME);
    return static_cast<int64_t*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

}  // namespace

int64_t count(Counter counter, int64_t amount) {
    static int64_t* const values = map_counters();
    return __atomic_add_fetch(values + int(counter), amount, __ATOMIC_RELAXED);
}

long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

bool has_fault(const char* name) {
    static const std::string fault = getenv("STUB_CUDA_FAULT") ? getenv("STUB_CUDA_FAULT") : "";
    return fault == name;
}

bool computes() {
    static const bool is_on = setting("STUB_CUDA_COMPUTE", 0);
    return is_on;
}

void trace(const char* format, ...) {
    static FILE* const file = setting("STUB_CUDA_TRACE", 0) ? fopen(report_path(".trace").c_str(), "ae") : nullptr;
    if (!file) return;
    char line[512];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    fprintf(file, "%s\n", line);
    fflush(file);
}

void die(const char* format, ...) {
    va_list values;
    va_start(values, format);
    fputs("stub CUDA: ", stderr);
    vfprintf(stderr, format, values);
    fputs("\n", stderr);
    abort();
}

cudaError_t fail(cudaError_t error, const char* call) {
    count(Counter::errors);
    trace("error %d in %s", error, call);
    return last_error = error;
}

CUresult as_driver(const std::function<cudaError_t()>& call) {
    const cudaError_t before = last_error, status = call();
    last_error = before;
    return CUresult(status);  // the two number their errors alike
}

}  // namespace stub

using namespace stub;

// An RTX 4070.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
    *card = {};
    strcpy(card->name, "NVIDIA Stand-in");
    card->totalGlobalMem = size_t(setting("STUB_CUDA_MIB", 12282)) << 20;
    card->major = 8, card->minor = 9;
    card->multiProcessorCount = 46, card->warpSize = 32;
    card->maxThreadsPerBlock = 1024, card->maxThreadsPerMultiProcessor = 1536;
    card->sharedMemPerBlock = 48 << 10, card->sharedMemPerBlockOptin = 99 << 10;
    card->sharedMemPerMultiprocessor = 100 << 10, card->l2CacheSize = 36 << 20;
    card->unifiedAddressing = card->canMapHostMemory = 1;
    card->pciBusID = 1;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    switch (attribute) {
        case cudaDevAttrUnifiedAddressing:
        case cudaDevAttrMemoryPoolsSupported:
        case cudaDevAttrCooperativeLaunch:
            *value = 1;
            break;
        case cudaDevAttrMultiProcessorCount:
            *value = 46;
            break;
        case cudaDevAttrComputeCapabilityMajor:
            *value = 8;
            break;
        case cudaDevAttrComputeCapabilityMinor:
            *value = 9;
            break;
        case cudaDevAttrMaxGridDimX:
            *value = INT32_MAX;
            break;
        case cudaDevAttrMaxSharedMemoryPerBlock:
            *value = 48 << 10;
            break;
        default:
            die("device attribute %d is not modelled", attribute);
    }
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* devices) { return *devices = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice, __func__) : cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int) { return snprintf(id, size, "0000:01:00.0"), cudaSuccess; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
    thread_local std::string text;
    return (text = error == cudaErrorMemoryAllocation ? "out of memory" : "error " + std::to_string(error)).c_str();
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) return *value = 1, CUDA_SUCCESS;
    return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}
