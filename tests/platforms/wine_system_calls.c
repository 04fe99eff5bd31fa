// Preloaded into Wine 8, which gets four of the system calls that Zig makes wrong. These answer as Windows does.
#define _GNU_SOURCE
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define SYSTEM_CALL uint32_t __attribute__((ms_abi))

enum { kInvalidInfoClass = 0xC0000003, kLockConflict = 0xC0000054, kLockNotGranted = 0xC0000055 };
enum { kBasic = 4, kDispositionEx = 64, kRenameEx = 65 };  // kinds of information about a file
enum { kBasicBytes = 40, kReadAttributes = 0x80, kShareAll = 7 };

struct Name {
    uint32_t size;
    void* folder;  // that the path is relative to, if any
};

// Wine's own.
SYSTEM_CALL NtLockFile(void*, void*, void*, void*, void*, void*, void*, void*, uint8_t, uint8_t);
SYSTEM_CALL NtUnlockFile(void*, void*, void*, void*, uintptr_t);
SYSTEM_CALL NtSetInformationFile(void*, void*, void*, uint32_t, int);
SYSTEM_CALL NtQueryInformationFile(void*, void*, void*, uint32_t, int);
SYSTEM_CALL NtQueryAttributesFile(const struct Name*, void*);
SYSTEM_CALL NtOpenFile(void**, uint32_t, const struct Name*, void*, uint32_t, uint32_t);
SYSTEM_CALL NtClose(void*);

// Wine's refuses a place for the status, which Windows requires.
static SYSTEM_CALL lock(void* file, void* event, void* callback, void* context, void* status_place, void* start,
                        void* length, void* key, uint8_t at_once, uint8_t exclusive) {
    const uint32_t status = NtLockFile(file, event, callback, context, NULL, start, length, key, at_once, exclusive);
    return status == kLockConflict ? kLockNotGranted : status;
}

// Wine's refuses that too, and reads 64 bits of a key that has 32.
static SYSTEM_CALL unlock(void* file, void* status_place, void* start, void* length, uint32_t key) {
    return NtUnlockFile(file, NULL, start, length, key);
}

// Wine lacks the newer ways to delete and rename, but doesn't say so as an older Windows does.
static SYSTEM_CALL set_information(void* file, void* status_place, void* information, uint32_t size, int kind) {
    if (kind == kDispositionEx || kind == kRenameEx) return kInvalidInfoClass;
    return NtSetInformationFile(file, status_place, information, size, kind);
}

// Wine's looks for a relative path in the current folder, whichever was named.
static SYSTEM_CALL query_attributes(const struct Name* name, void* attributes) {
    if (!name->folder) return NtQueryAttributesFile(name, attributes);
    void *file, *status_place[2];
    uint32_t status = NtOpenFile(&file, kReadAttributes, name, status_place, kShareAll, 0);
    if (status) return status;
    status = NtQueryInformationFile(file, status_place, attributes, kBasicBytes, kBasic);
    NtClose(file);
    return status;
}

// Wine's table of system calls has no name that can be looked up, but it lies among ntdll's relocated constants.
static int redirect(struct dl_phdr_info* library, size_t size, void* unused) {
    if (!strstr(library->dlpi_name, "/ntdll.so")) return 0;
    for (const ElfW(Phdr)* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
        if (part->p_type != PT_GNU_RELRO) continue;
        const uintptr_t start = library->dlpi_addr + part->p_vaddr, end = start + part->p_memsz, page = start & ~4095ul;
        mprotect((void*)page, end - page, PROT_READ | PROT_WRITE);
        for (void** entry = (void**)start; entry < (void**)end; ++entry) {
            if (*entry == NtLockFile) *entry = lock;
            if (*entry == NtUnlockFile) *entry = unlock;
            if (*entry == NtSetInformationFile) *entry = set_information;
            if (*entry == NtQueryAttributesFile) *entry = query_attributes;
        }
    }
    return 1;
}

__attribute__((constructor)) static void start(void) { dl_iterate_phdr(redirect, NULL); }
