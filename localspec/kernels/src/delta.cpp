// GATED_DELTA_NET as a custom operation, together with the CPY that puts its states into the cache.
#include <algorithm>
#include <cmath>
#include <new>
#include <utility>

#include "session.h"

namespace localspec {
namespace {

struct Params {
    int32_t slots;
    // Without these, the states go behind the result, as ggml puts them.
    States *states;
    int64_t first_cell;
};

bool logs_its_tokens(const Params &params, int64_t tokens) {
    return params.states && tokens > 1 && tokens <= params.slots;
}

// Queries and keys may have fewer heads, which are then repeated.
const float *row_of(const Tensor *tensor, int64_t head, int64_t token, int64_t sequence) {
    return reinterpret_cast<const float *>(tensor->data + head % tensor->ne[1] * tensor->nb[1] + token * tensor->nb[2] +
                                           sequence * tensor->nb[3]);
}

void run_head(Session &session, Tensor *node, int64_t sequence, int head) {
    const auto [slots, states, first_cell] = params_of<Params>(node);
    const auto [size, heads, count, sequences] = node->src[2]->ne;
    const int64_t state_at = head * size * size;
    const int64_t cell = first_cell + sequence;
    auto *outputs = reinterpret_cast<float *>(node->data);
    thread_local std::vector<DeltaToken> tokens;
    tokens.resize(count);
    for (int64_t t = 0; t < count; t++) {
        const auto input = [&, at = t](int index) { return row_of(node->src[index], head, at, sequence); };
        tokens[t] = {input(0),
                     input(1),
                     input(2),
                     std::exp(*input(3)),
                     *input(4),
                     1 / std::sqrt(static_cast<float>(size)),
                     outputs + ((sequence * count + t) * heads + head) * size,
                     nullptr,
                     nullptr};
    }
    if (logs_its_tokens({slots, states, first_cell}, count)) {
        tokens[0].state = states->logs[cell].first_state + state_at;
        float *update = states->updates(cell, head);
        for (int64_t t = 1; t < count; t++, update += update_floats(static_cast<int>(size))) {
            std::copy_n(tokens[t].key, size, update);
            tokens[t].deltas = update + size;
            update[2 * size] = tokens[t].decay;
        }
    } else if (states) {
        tokens.back().state = states->row(0, cell) + state_at;
    } else {
        float *behind = outputs + size * heads * count * sequences;
        for (int64_t slot = 0; slot < std::min<int64_t>(slots, count); slot++)
            tokens[count - 1 - slot].state = behind + (slot * sequences + sequence) * heads * size * size + state_at;
    }
    const auto *state = reinterpret_cast<const float *>(node->src[5]->data + sequence * node->src[5]->nb[3]);
    session.isa.recurrent.delta_rule(state + state_at, static_cast<int>(size), tokens.data(), static_cast<int>(count));
}

void run_delta_rule(Session &session, Tensor *node, Worker worker) {
    const int64_t *shape = node->src[2]->ne;
    session.team.share(worker, shape[3] * shape[1], [&](int64_t unit) {
        run_head(session, node, unit / shape[1], static_cast<int>(unit % shape[1]));
    });
}

// The delta rule has stored the states already. The logs' lengths change only now, as the gather needed the old ones.
void run_store(Session &, Tensor *node, Worker worker) {
    const Tensor *rule = node->src[0]->view_src;
    const auto params = params_of<Params>(rule);
    const int64_t *shape = rule->src[2]->ne;
    const bool is_logged = logs_its_tokens(params, shape[2]);
    for (int64_t cell = params.first_cell; worker.index == 0 && cell < params.first_cell + shape[3]; cell++) {
        params.states->logs[cell].tokens = is_logged ? static_cast<int>(shape[2]) : 0;
        if (is_logged)
            params.states->mark_as_logged(cell);
    }
}

constexpr Operation kDeltaRule = {run_delta_rule};
constexpr Operation kStore = {run_store};

}  // namespace

bool take_delta_rule(Session &session, Tensor *node) {
    const Tensor *values = node->src[2];
    const int64_t size = values->ne[0];
    session.last_delta_rule = nullptr;
    // Kimi's form, with a decay for each column, is not covered.
    if (size % kWidestVector != 0 || size > kMaxHead || node->src[3]->ne[0] != 1)
        return false;
    for (int index = 0; index < 5; index++)
        if (session.format_of(node->src[index]) != Format::F32 || node->src[index]->ne[3] != values->ne[3])
            return false;
    set_params(node, Params{options_of<int32_t>(node), nullptr, 0});
    add_link(session, node, kDeltaRule);
    session.last_delta_rule = node;
    return true;
}

bool take_state_store(Session &session, Tensor *node) {
    Tensor *rule = session.last_delta_rule;
    const Tensor *cache = node->src[1]->view_src;
    if (!rule || node->src[0]->view_src != rule || !cache || cache->op != session.ids.ops.none)
        return false;
    const auto [size, heads, count, sequences] = rule->src[2]->ne;
    auto params = params_of<Params>(rule);
    const bool takes_the_states = node->src[0]->view_offs == sizeof(float) * size * heads * count * sequences;
    if (!takes_the_states || session.format_of(cache) != Format::F32 || cache->ne[0] != size * size * heads)
        return false;
    States &states = session.states[cache];
    states.data = reinterpret_cast<float *>(cache->data);
    states.size = static_cast<int>(size);
    states.heads = static_cast<int>(heads);
    states.slots = params.slots;
    states.logs.resize(cache->ne[1] / params.slots);
    params.states = &states;
    params.first_cell = static_cast<int64_t>(node->src[1]->view_offs / cache->nb[1]);
    for (int64_t sequence = 0; logs_its_tokens(params, count) && sequence < sequences; sequence++) {
        States::Log &log = states.logs.at(params.first_cell + sequence);
        if (!log.first_state)
            log.first_state = reinterpret_cast<float *>(session.arena.take(sizeof(float) * states.row_floats()));
        if (!log.first_state)
            throw std::bad_alloc();
        log.updates.resize(heads * params.slots * update_floats(states.size));
    }
    add_link(session, node, kStore);
    set_params(rule, params);
    session.last_delta_rule = nullptr;
    return true;
}

}  // namespace localspec
