// What the kernels know about one layer's recurrent states.
//
// For rollback, llama.cpp keeps a sequence's state after each of a batch's last tokens, in `slots` rows for each cell.
// Writing those would cost more than verifying the tokens. So we keep the state after the first token and the small
// update that each later one made, and work a row out when it is read. Rows after slot 0 then take no memory.
#pragma once

#include <cstdint>
#include <vector>

#include "isa.h"

namespace localspec {

struct States {
    // Of one cell's last batch, if that could be rolled back.
    struct Log {
        int tokens = 0;
        float *first_state = nullptr;  // in the session's arena, whose huge pages are quick to fault in
        std::vector<float> updates;    // by head, then by token
    };

    float *data = nullptr;
    int size = 0;  // a head's state is a square of this side
    int heads = 0;
    int slots = 0;
    std::vector<Log> logs;  // by cell

    int64_t head_floats() const { return int64_t{size} * size; }
    int64_t row_floats() const { return head_floats() * heads; }
    int64_t cells() const { return static_cast<int64_t>(logs.size()); }
    float *row(int slot, int64_t cell) const { return data + (slot * cells() + cell) * row_floats(); }
    float *updates(int64_t cell, int head) {
        return logs[cell].updates.data() + int64_t{head} * slots * update_floats(size);
    }

    // Slot 0 is llama.cpp's to clear, fill and move as well, so a mark in the row itself says that the log stands for
    // it.
    void mark_as_logged(int64_t cell) const;
    bool is_logged(int slot, int64_t cell) const;
    void read(const Isa &isa, int slot, int64_t cell, int head, float *out);
    // For llama.cpp's own calls that save a state.
    void write_out(const Isa &isa, int slot);
    void release_snapshots() const;
};

}  // namespace localspec
