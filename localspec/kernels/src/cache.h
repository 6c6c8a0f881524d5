// What the kernels know about one layer's keys or values.
//
// llama.cpp stores a cache cell by cell, which attention can only read slowly. We take over both the writes and
// the reads, and use the same memory in a layout of our own (cache_layouts.h). Nothing else may then touch it.
#pragma once

#include <cstdint>
#include <vector>

#include "ggml_abi.h"
#include "isa.h"

namespace localspec {

struct Cache {
    enum class Role { Undecided, Keys, Values, LeftToGgml };
    Role role = Role::Undecided;
    Tensor *first_write = nullptr;  // while undecided
    char *data = nullptr;
    int64_t head_size = 0;
    int64_t heads = 0;
    size_t cell_bytes = 0;
    const AttentionKernels *kernels = nullptr;

    // When each cell was written. Cells are reused in an order that depends on history, but a sequence only grows
    // and shrinks at its end, so the order in which its cells were written is their position order.
    std::vector<uint64_t> written_at;
    uint64_t clock = 0;

    bool is_ours() const { return role == Role::Keys || role == Role::Values; }
    CacheHead head(int64_t index) const {
        const size_t cells = written_at.size();
        return {reinterpret_cast<uint8_t *>(data) + index * (cell_bytes / heads) * cells, cells,
                static_cast<int>(head_size)};
    }
};

}  // namespace localspec
