// GET_ROWS on recurrent states as a custom operation.
#include <algorithm>
#include <cstring>

#include "session.h"

namespace localspec {
namespace {

constexpr uint32_t kLoggedMark = 0x7fa5'10c5;  // a signalling NaN, which no arithmetic gives

void run_gather(Session &session, Tensor *node, Worker worker) {
    States &states = *params_of<States *>(node);
    const auto *rows = reinterpret_cast<const int32_t *>(node->src[1]->data);
    session.team.share(worker, node->ne[1] * states.heads, [&](int64_t unit) {
        const int32_t row = rows[unit / states.heads];
        float *out = reinterpret_cast<float *>(node->data) + unit * states.head_floats();
        states.read(session.isa, static_cast<int>(row / states.cells()), row % states.cells(),
                    static_cast<int>(unit % states.heads), out);
    });
}

constexpr Operation kGather = {run_gather};

}  // namespace

void States::mark_as_logged(int64_t cell) const { std::memcpy(row(0, cell), &kLoggedMark, sizeof kLoggedMark); }

bool States::is_logged(int slot, int64_t cell) const {
    return slot < logs[cell].tokens && (slot > 0 || std::memcmp(row(0, cell), &kLoggedMark, sizeof kLoggedMark) == 0);
}

void States::read(const Isa &isa, int slot, int64_t cell, int head, float *out) {
    const Log &log = logs[cell];
    if (is_logged(slot, cell))
        isa.recurrent.replay(log.first_state + head * head_floats(), size, updates(cell, head), log.tokens - 1 - slot,
                             out);
    else
        isa.recurrent.replay(row(slot, cell) + head * head_floats(), size, nullptr, 0, out);
}

void States::write_out(const Isa &isa, int slot) {
    for (int64_t cell = 0; cell < cells(); cell++)
        // The first head comes last, since it overwrites the mark.
        for (int head = heads - 1; head >= 0 && is_logged(slot, cell); head--)
            read(isa, slot, cell, head, row(slot, cell) + head * head_floats());
}

void States::release_snapshots() const {
    release_pages(row(1, 0), sizeof(float) * row_floats() * cells() * (slots - 1));
}

States *states_behind(Session &session, const Tensor *tensor) {
    const auto found = tensor ? session.states.find(tensor->view_src) : session.states.end();
    return found == session.states.end() ? nullptr : &found->second;
}

bool take_state_gather(Session &session, Tensor *node) {
    States *states = states_behind(session, node->src[0]);
    if (!states || node->ne[0] != states->row_floats() || node->src[0]->view_offs != 0 ||
        node->ne[2] * node->ne[3] != 1)
        return false;
    set_params(node, states);
    add_link(session, node, kGather);
    return true;
}

}  // namespace localspec
