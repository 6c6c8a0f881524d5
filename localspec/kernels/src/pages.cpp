#include "pages.h"

#include <algorithm>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace localspec {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMinMapping = 256 << 20;
constexpr size_t kCacheLine = 64;

uintptr_t round_up(uintptr_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

#ifdef _WIN32
void *map(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void unmap(void *memory, size_t) { VirtualFree(memory, 0, MEM_RELEASE); }
#else
void *map(size_t bytes) {
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return nullptr;
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}
void unmap(void *memory, size_t bytes) { munmap(memory, bytes); }
#endif

}  // namespace

Arena::~Arena() {
    for (const auto &[memory, bytes] : mappings_)
        unmap(memory, bytes);
}

uint8_t *Arena::take(size_t bytes) {
    bytes = round_up(bytes, kCacheLine);
    if (bytes > left_) {
        const size_t usable = std::max(bytes, kMinMapping);
        void *memory = map(usable + kHugePage);
        if (!memory)
            return nullptr;
        mappings_.emplace_back(memory, usable + kHugePage);
        next_ = reinterpret_cast<uint8_t *>(round_up(reinterpret_cast<uintptr_t>(memory), kHugePage));
        left_ = usable;
    }
    next_ += bytes;
    left_ -= bytes;
    return next_ - bytes;
}

void release_pages(const void *data, size_t bytes) {
#ifdef _WIN32
    VirtualUnlock(const_cast<void *>(data), bytes);  // on pages that are not locked, this trims the working set
#else
    const size_t page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(data), page);
    const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / page * page;
    if (begin < end)
        madvise(reinterpret_cast<void *>(begin), end - begin, MADV_DONTNEED);
#endif
}

}  // namespace localspec
