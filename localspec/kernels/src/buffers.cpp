// llama.cpp writes zeros over a whole new cache, which takes about a second a gigabyte and makes all of it resident.
// Linux can instead drop the pages, and gives zeroed ones when they are first used.
#include "buffers.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>

namespace localspec {

// As in ggml-backend-impl.h.
struct Buffer {
    void *functions_before[9];
    void (*clear)(Buffer *, uint8_t value);
    void *functions_after[4];
    BufferType *type;
    char *data;
    size_t size;
};

struct BufferType {
    void *name;
    Buffer *(*allocate)(BufferType *, size_t size);
};

namespace {

// A smaller buffer, such as the logits', is about to be filled anyway.
constexpr size_t kMinBytes = 16 << 20;

decltype(BufferType::allocate) ggml_allocate;

void clear(Buffer *buffer, uint8_t value) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const size_t head = -reinterpret_cast<uintptr_t>(buffer->data) % page;
    size_t dropped = (buffer->size - head) / page * page;
    if (value != 0 || madvise(buffer->data + head, dropped, MADV_DONTNEED) != 0)
        dropped = 0;
    std::memset(buffer->data, value, head);
    std::memset(buffer->data + head + dropped, value, buffer->size - head - dropped);
}

Buffer *allocate(BufferType *type, size_t size) {
    Buffer *buffer = ggml_allocate(type, size);
    // These fields lie behind the functions, so they show that the layout is the one above.
    if (buffer && size >= kMinBytes && buffer->type == type && buffer->size == size)
        buffer->clear = clear;
    return buffer;
}

}  // namespace

void zero_lazily(BufferType *type) {
    static std::atomic<bool> done;
    if (!done.exchange(true)) {
        ggml_allocate = type->allocate;
        type->allocate = allocate;
    }
}

}  // namespace localspec
#else
void localspec::zero_lazily(BufferType *) {}
#endif
