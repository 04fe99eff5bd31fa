#include "tiers/system_queue.h"

#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#endif

namespace strata::tiers {

#ifdef __linux__

SystemQueue::SystemQueue(int depth) : depth_(depth) {
    if (depth && syscall(SYS_io_setup, depth, &context_) != 0) depth_ = 0;
}

SystemQueue::~SystemQueue() {
    if (depth_) syscall(SYS_io_destroy, context_);
}

size_t SystemQueue::submit(const std::vector<Read*>& reads) {
    std::vector<iocb> requests(std::min(depth_ - under_way_, reads.size()));
    std::vector<iocb*> pointers;
    for (iocb& request : requests) {
        const Read& read = *reads[pointers.size()];
        if (read.file->direct_descriptor() < 0) break;  // a read through the system's cache would block here
        request.aio_data = uintptr_t(&read);
        request.aio_lio_opcode = IOCB_CMD_PREAD;
        request.aio_fildes = read.file->direct_descriptor();
        request.aio_buf = uintptr_t(read.destination);
        request.aio_nbytes = read.size;
        request.aio_offset = int64_t(read.offset);
        pointers.push_back(&request);
    }
    if (pointers.empty()) return 0;
    const size_t started = std::max(0L, syscall(SYS_io_submit, context_, long(pointers.size()), pointers.data()));
    under_way_ += started;
    return started;
}

std::vector<std::pair<Read*, bool>> SystemQueue::poll() {
    if (!under_way_) return {};
    constexpr long kMost = 64;
    io_event events[kMost];
    timespec no_wait{};
    const long count = syscall(SYS_io_getevents, context_, 0L, kMost, events, &no_wait);
    std::vector<std::pair<Read*, bool>> ended;
    for (long index = 0; index < count; ++index) {
        Read* read = reinterpret_cast<Read*>(uintptr_t(events[index].data));
        ended.emplace_back(read, events[index].res >= int64_t(read->least));
    }
    under_way_ -= ended.size();
    return ended;
}

#else

SystemQueue::SystemQueue(int) : depth_(0) {}
SystemQueue::~SystemQueue() = default;
size_t SystemQueue::submit(const std::vector<Read*>&) { return 0; }
std::vector<std::pair<Read*, bool>> SystemQueue::poll() { return {}; }

#endif

}  // namespace strata::tiers
