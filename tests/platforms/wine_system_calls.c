// Preloaded into Wine 8, where three system calls that Zig makes answer "not implemented". These answer as Windows does.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define NTDLL "/usr/lib/x86_64-linux-gnu/wine/x86_64-unix/ntdll.so"
#define WINAPI __attribute__((ms_abi))

enum { kInvalidInfoClass = 0xC0000003, kLockConflict = 0xC0000054, kLockNotGranted = 0xC0000055 };
enum { kDispositionEx = 64, kRenameEx = 65 };

static uint32_t(WINAPI* wines_lock)(void*, void*, void*, void*, void*, void*, void*, void*, uint8_t, uint8_t);
static uint32_t(WINAPI* wines_unlock)(void*, void*, void*, void*, uintptr_t);
static uint32_t(WINAPI* wines_set)(void*, void*, void*, uint32_t, int);

// NtLockFile. Wine's refuses a place for the status, which Windows requires.
static uint32_t WINAPI lock(void* file, void* event, void* callback, void* context, void* status_place, void* start,
                            void* length, void* key, uint8_t at_once, uint8_t exclusive) {
    const uint32_t status = wines_lock(file, event, callback, context, NULL, start, length, key, at_once, exclusive);
    return status == kLockConflict ? kLockNotGranted : status;
}

// NtUnlockFile. Wine's refuses that too, and reads 64 bits of a key that has 32.
static uint32_t WINAPI unlock(void* file, void* status_place, void* start, void* length, uint32_t key) {
    return wines_unlock(file, NULL, start, length, key);
}

// NtSetInformationFile. This is the answer of a Windows that lacks the newer ways to delete and rename.
static uint32_t WINAPI set(void* file, void* status_place, void* information, uint32_t size, int kind) {
    if (kind == kDispositionEx || kind == kRenameEx) return kInvalidInfoClass;
    return wines_set(file, status_place, information, size, kind);
}

// Wine's table of system calls has no name that can be looked up, but it lies among ntdll's relocated constants.
static int redirect(struct dl_phdr_info* library, size_t size, void* unused) {
    if (strcmp(library->dlpi_name, NTDLL) != 0) return 0;
    for (const ElfW(Phdr)* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
        if (part->p_type != PT_GNU_RELRO) continue;
        const uintptr_t start = library->dlpi_addr + part->p_vaddr, end = start + part->p_memsz, page = start & ~4095ul;
        mprotect((void*)page, end - page, PROT_READ | PROT_WRITE);
        for (void** entry = (void**)start; entry < (void**)end; ++entry) {
            if (*entry == wines_lock) *entry = lock;
            if (*entry == wines_unlock) *entry = unlock;
            if (*entry == wines_set) *entry = set;
        }
    }
    return 1;
}

__attribute__((constructor)) static void start(void) {
    void* ntdll = dlopen(NTDLL, RTLD_NOW);
    wines_lock = dlsym(ntdll, "NtLockFile");
    wines_unlock = dlsym(ntdll, "NtUnlockFile");
    wines_set = dlsym(ntdll, "NtSetInformationFile");
    dl_iterate_phdr(redirect, NULL);
}
