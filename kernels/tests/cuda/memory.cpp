// Device and pinned memory, both mapped lazily, and the copies between them.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "stub.h"

namespace stub {
namespace {

constexpr size_t kGranule = 2 << 20;
constexpr size_t kMostSoiled = 128 << 20;  // of one allocation, since touching it takes real memory

struct Allocation {
    size_t bytes;
    Place place;
};

std::mutex mutex;
auto& allocations = *new std::map<const char*, Allocation>;

int64_t total_vram() { return setting("STUB_CUDA_MIB", 12282) << 20; }
int64_t free_vram() { return total_vram() - (setting("STUB_CUDA_TAKEN_MIB", 400) << 20) - count(Counter::vram, 0); }
int64_t rounded(size_t bytes) { return bytes < kGranule / 2 ? bytes : (bytes + kGranule - 1) / kGranule * kGranule; }

bool charge(Place place, int64_t bytes) {
    if (place == Place::Pinned) {
        if (count(Counter::pinned, 0) + bytes > setting("STUB_CUDA_PINNABLE_MIB", 1 << 30) << 20) return false;
        return count(Counter::pinned, bytes), true;
    }
    if (bytes > free_vram()) return false;
    const int64_t above = count(Counter::vram, bytes) - count(Counter::peak_vram, 0);
    if (above > 0) count(Counter::peak_vram, above);
    return true;
}

void* reserve(size_t bytes, int access) {
    return mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

cudaError_t allocate(void** start, size_t bytes, Place place) {
    const std::lock_guard lock(mutex);
    *start = nullptr;
    if (!bytes) return cudaSuccess;
    trace("allocate %s %zu", place == Place::Device ? "device" : "pinned", bytes);
    if (!charge(place, rounded(bytes))) return fail(cudaErrorMemoryAllocation, __func__);
    count(Counter::allocations);
    *start = reserve(bytes, PROT_READ | PROT_WRITE);
    // A card's new memory isn't zeros. These bytes are NaN in every type of float.
    if (place == Place::Device && computes()) memset(*start, 0xFF, std::min(bytes, kMostSoiled));
    allocations[static_cast<char*>(*start)] = {bytes, place};
    return cudaSuccess;
}

cudaError_t release(void* start, Place place, bool unmap) {
    if (!start) return cudaSuccess;
    drain_all();  // as CUDA does
    const std::lock_guard lock(mutex);
    const auto found = allocations.find(static_cast<char*>(start));
    if (found == allocations.end() || found->second.place != place) return fail(cudaErrorInvalidValue, __func__);
    trace("free %s %zu", place == Place::Device ? "device" : "pinned", found->second.bytes);
    charge(place, -rounded(found->second.bytes));
    if (unmap) munmap(start, found->second.bytes);
    allocations.erase(found);
    return cudaSuccess;
}

// Gives whole pages of zeros back to the system.
void fill(char* start, int value, size_t bytes) {
    const size_t head = -uintptr_t(start) % 4096, pages = bytes > head ? (bytes - head) / 4096 * 4096 : 0;
    if (value || pages < kGranule) return void(memset(start, value, bytes));
    memset(start, 0, head);
    madvise(start + head, pages, MADV_DONTNEED);
    memset(start + head + pages, 0, bytes - head - pages);
}

}  // namespace

Place place_of(const void* start, size_t bytes) {
    const std::lock_guard lock(mutex);
    auto found = allocations.upper_bound(static_cast<const char*>(start));
    if (found-- == allocations.begin()) return Place::Pageable;
    const bool is_inside = static_cast<const char*>(start) + bytes <= found->first + found->second.bytes;
    return is_inside ? found->second.place : Place::Pageable;
}

}  // namespace stub

using namespace stub;

cudaError_t cudaMalloc(void** start, size_t bytes) { return allocate(start, bytes, Place::Device); }
cudaError_t cudaMallocHost(void** start, size_t bytes) { return allocate(start, bytes, Place::Pinned); }
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) { return allocate(start, bytes, Place::Pinned); }
cudaError_t cudaFree(void* start) { return release(start, Place::Device, true); }
cudaError_t cudaFreeHost(void* start) { return release(start, Place::Pinned, true); }
cudaError_t cudaHostUnregister(void* start) { return release(start, Place::Pinned, false); }
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) { return *device = host, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return *free = free_vram(), *total = total_vram(), cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
    if (place_of(start) != Place::Pageable) return fail(cudaErrorHostMemoryAlreadyRegistered, __func__);
    const std::lock_guard lock(mutex);
    trace("register %zu", bytes);
    if (!charge(Place::Pinned, rounded(bytes))) return fail(cudaErrorMemoryAllocation, __func__);
    allocations[static_cast<char*>(start)] = {bytes, Place::Pinned};
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* start) {
    const cudaMemoryType types[] = {cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice};
    *attributes = {};
    attributes->type = types[int(place_of(start))];
    return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
                              cudaMemcpyKind kind, cudaStream_t stream) {
    if (!width || !rows) return cudaSuccess;
    const Place source = place_of(from, (rows - 1) * from_pitch + width),
                target = place_of(to, (rows - 1) * to_pitch + width);
    const bool up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
    if (up == (source == Place::Device) || down == (target == Place::Device))
        return fail(cudaErrorInvalidValue, __func__);
    const bool is_pageable = source == Place::Pageable || target == Place::Pageable;
    trace("copy %s %zu%s", up ? "up" : down ? "down" : "within", width * rows, is_pageable ? " pageable" : "");
    const auto copy = [=] {
        count(up ? Counter::bytes_up : down ? Counter::bytes_down : Counter::bytes_within, width * rows);
        if (is_pageable) count(Counter::pageable_bytes, width * rows);
        if (!down && width > 256 << 10 && !computes()) return;
        for (size_t row = 0; row < rows; ++row) {
            memmove(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
        }
    };
    const cudaError_t status = enqueue(stream, {Work::Copy, copy});
    if (is_pageable && !is_capturing(stream)) drain(stream);  // the worst that CUDA allows itself
    return status;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
    if (bytes && place_of(start, bytes) != Place::Device) return fail(cudaErrorInvalidValue, __func__);
    trace("memset %zu", bytes);
    return enqueue(stream, {Work::Fill, [=] { fill(static_cast<char*>(start), value, bytes); }});
}

// ggml's pool of scratch memory, which grows at its end. A handle is only a size.
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
    return *bytes = kGranule, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
    const std::lock_guard lock(mutex);
    *start = CUdeviceptr(reserve(bytes, PROT_NONE));
    allocations[reinterpret_cast<char*>(*start)] = {0, Place::Device};
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
    const std::lock_guard lock(mutex);
    trace("allocate pool %zu", bytes);
    if (!charge(Place::Device, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    count(Counter::allocations), count(Counter::pool, bytes);
    return *handle = bytes, CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t, CUmemGenericAllocationHandle, unsigned long long) {
    const std::lock_guard lock(mutex);
    std::prev(allocations.upper_bound(reinterpret_cast<char*>(start)))->second.bytes += bytes;
    mprotect(reinterpret_cast<void*>(start), bytes, PROT_READ | PROT_WRITE);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    count(Counter::pool, -int64_t(bytes));
    return CUresult(release(reinterpret_cast<void*>(start), Place::Device, false));
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
    return munmap(reinterpret_cast<void*>(start), bytes), CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }
