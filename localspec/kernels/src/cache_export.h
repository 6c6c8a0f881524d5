// Lets llama.cpp save and restore a sequence of a cache that lies in our layout.
//
// llama.cpp copies runs of cells through its buffer's get_tensor and set_tensor. While a CacheExport lives, those are
// ours, and gather or scatter each cell's bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <utility>
#include <vector>

#include "session.h"

namespace localspec {

class CacheExport {
public:
    // `write_order` is that of the export being restored, or empty when saving.
    CacheExport(Session &session, std::vector<uint64_t> write_order);
    CacheExport(const CacheExport &) = delete;
    ~CacheExport();

    // llama.cpp lists a sequence's cells by index, so this tells their order: a `written_at` for each cell copied.
    const std::vector<uint64_t> &write_order() const { return write_order_; }
    // Once llama.cpp is done. Restored cells become the latest written.
    void finish();

private:
    struct Functions {
        void *before[4];
        void (*set)(void *buffer, Tensor *, const void *data, size_t offset, size_t size);
        void (*get)(void *buffer, const Tensor *, void *data, size_t offset, size_t size);
    };

    static void get(void *buffer, const Tensor *tensor, void *data, size_t offset, size_t size);
    static void set(void *buffer, Tensor *tensor, const void *data, size_t offset, size_t size);
    static void copy_cell(const Cache &cache, size_t cell, uint8_t *bytes, Direction direction);
    Cache *cache_of(const Tensor *tensor) const;

    // The buffer's functions get no argument of ours. They run in the thread that called llama.cpp.
    static inline thread_local CacheExport *current = nullptr;

    Session &session_;
    std::map<void *, Functions> originals_;  // by buffer
    std::vector<uint64_t> write_order_;
    size_t used_ = 0;
    std::map<Cache *, std::vector<std::pair<uint64_t, size_t>>> restored_;  // each cell after its saved `written_at`
};

inline void CacheExport::copy_cell(const Cache &cache, size_t cell, uint8_t *bytes, Direction direction) {
    const auto copy = cache.role == Cache::Role::Keys ? cache.kernels->copy_key : cache.kernels->copy_value;
    for (int64_t head = 0; head < cache.heads; head++)
        copy(cache.head(head), static_cast<int>(cell), bytes + head * (cache.cell_bytes / cache.heads), direction);
}

inline CacheExport::CacheExport(Session &session, std::vector<uint64_t> write_order)
    : session_(session), write_order_(std::move(write_order)) {
    // A buffer starts with its functions, as in ggml-backend-impl.h.
    for (const auto &[tensor, cache] : session.caches)
        if (cache.is_ours())
            originals_.try_emplace(tensor->buffer, *static_cast<Functions *>(tensor->buffer));
    for (const auto &[buffer, functions] : originals_) {
        static_cast<Functions *>(buffer)->get = get;
        static_cast<Functions *>(buffer)->set = set;
    }
    current = this;
}

inline CacheExport::~CacheExport() {
    for (const auto &[buffer, functions] : originals_)
        *static_cast<Functions *>(buffer) = functions;
    current = nullptr;
}

inline void CacheExport::finish() {
    for (auto &[cache, cells] : restored_) {
        std::sort(cells.begin(), cells.end());
        for (const auto &[written_at, cell] : cells)
            cache->written_at[cell] = ++cache->clock;
    }
}

inline Cache *CacheExport::cache_of(const Tensor *tensor) const {
    Cache *cache = cache_behind(session_, tensor);
    return cache && cache->is_ours() ? cache : nullptr;
}

// llama.cpp calls these two from a destructor, so they must not throw.
inline void CacheExport::get(void *buffer, const Tensor *tensor, void *data, size_t offset, size_t size) try {
    const Cache *cache = current->cache_of(tensor);
    if (!cache)
        return current->originals_.at(buffer).get(buffer, tensor, data, offset, size);
    for (size_t at = 0; at < size; at += cache->cell_bytes) {
        const size_t cell = (offset + at) / cache->cell_bytes;
        current->write_order_.push_back(cache->written_at.at(cell));
        copy_cell(*cache, cell, static_cast<uint8_t *>(data) + at, Direction::Out);
    }
} catch (const std::exception &) {
    current->session_.failure = "the cache could not be saved";
}

inline void CacheExport::set(void *buffer, Tensor *tensor, const void *data, size_t offset, size_t size) try {
    Cache *cache = current->cache_of(tensor);
    if (!cache)
        return current->originals_.at(buffer).set(buffer, tensor, data, offset, size);
    auto &restored = current->restored_[cache];
    for (size_t at = 0; at < size; at += cache->cell_bytes) {
        const size_t cell = (offset + at) / cache->cell_bytes;
        restored.emplace_back(current->write_order_.at(current->used_++), cell);
        copy_cell(*cache, cell, static_cast<uint8_t *>(const_cast<void *>(data)) + at, Direction::In);
    }
} catch (const std::exception &) {
    current->session_.failure = "the cache could not be restored";
}

}  // namespace localspec
