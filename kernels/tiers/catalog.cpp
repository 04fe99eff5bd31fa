#include "tiers/catalog.h"

#include <cerrno>
#include <cstring>
#include <stdexcept>

#ifdef _WIN32
#include <windows.h>

#include <filesystem>
#else
#include <fcntl.h>
#include <unistd.h>
#endif

namespace strata::tiers {

#ifdef _WIN32

namespace {

std::string describe(DWORD error) {
    return error == ERROR_HANDLE_EOF ? "the file has been cut short" : "Windows error " + std::to_string(error);
}

}  // namespace

File::File(const std::string& path, bool cached) : path_(path), is_cached_(cached) {
    // Windows performs the reads of a handle one at a time, unless it is overlapped.
    const DWORD flags = FILE_FLAG_OVERLAPPED | (cached ? 0 : FILE_FLAG_NO_BUFFERING);
    const std::filesystem::path name = std::filesystem::u8path(path);
    const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE;  // as llama.cpp opens it
    handle_ = intptr_t(CreateFileW(name.c_str(), GENERIC_READ, sharing, nullptr, OPEN_EXISTING, flags, nullptr));
    if (HANDLE(handle_) == INVALID_HANDLE_VALUE) {
        const std::string reason = describe(GetLastError());
        throw std::runtime_error("can't open " + path + ": " + reason);
    }
}

File::~File() { CloseHandle(HANDLE(handle_)); }

void File::read(uint8_t* destination, uint64_t offset, size_t size, size_t least) const {
    const HANDLE file = HANDLE(handle_);
    OVERLAPPED request{};
    request.Offset = DWORD(offset);
    request.OffsetHigh = DWORD(offset >> 32);
    // Without an event of its own, the wait would end when any thread's read does.
    request.hEvent = CreateEventW(nullptr, TRUE, FALSE, nullptr);
    const bool has_begun = request.hEvent && (ReadFile(file, destination, DWORD(size), nullptr, &request) ||
                                              GetLastError() == ERROR_IO_PENDING);
    DWORD done = 0;
    DWORD error = has_begun && GetOverlappedResult(file, &request, &done, TRUE) ? ERROR_SUCCESS : GetLastError();
    if (request.hEvent) CloseHandle(request.hEvent);
    if (error == ERROR_SUCCESS && done < least) error = ERROR_HANDLE_EOF;
    if (error != ERROR_SUCCESS) throw std::runtime_error("can't read an expert from " + path_ + ": " + describe(error));
}

#else

File::File(const std::string& path, bool cached) : path_(path), is_cached_(cached), handle_(-1) {
#ifdef O_DIRECT
    if (!cached) handle_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
    direct_ = handle_ >= 0;
    drops_pages_ = !cached && !direct_;  // some file systems refuse O_DIRECT
#endif
    if (handle_ < 0) handle_ = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (handle_ < 0) throw std::runtime_error("can't open " + path + ": " + std::strerror(errno));
#ifdef F_NOCACHE
    if (!cached) fcntl(int(handle_), F_NOCACHE, 1);
#endif
}

File::~File() { close(int(handle_)); }

void File::read(uint8_t* destination, uint64_t offset, size_t size, size_t least) const {
    for (size_t done = 0; done < least;) {
        const ssize_t count = pread(int(handle_), destination + done, size - done, off_t(offset + done));
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) {
            const char* reason = count ? std::strerror(errno) : "the file has been cut short";
            throw std::runtime_error("can't read an expert from " + path_ + ": " + reason);
        }
        done += size_t(count);
    }
#ifdef POSIX_FADV_DONTNEED
    if (drops_pages_) posix_fadvise(int(handle_), off_t(offset), off_t(size), POSIX_FADV_DONTNEED);
#endif
}

#endif

Files::Files(const Catalog& catalog, bool cached) {
    for (const auto& [layer, files] : catalog) {
        for (const Stack& stack : files.stacks) {
            if (stack.rows && !files_.count(stack.path))
                files_[stack.path] = std::make_unique<File>(stack.path, cached);
        }
    }
}

}  // namespace strata::tiers
