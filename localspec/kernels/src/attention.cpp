// FLASH_ATTN_EXT as a custom operation.
#include <algorithm>
#include <limits>

#include "session.h"

namespace localspec {
namespace {

// FLASH_ATTN_EXT's own op_params.
struct Options {
    float scale, alibi, softcap;
};

struct Params {
    const std::vector<Run> *runs;
    const Cache *keys, *values;
    float scale, softcap;
};

// Some of the queries that one cache head serves. They are numbered by token, then by query head.
struct QueryTile {
    const Run *run;
    int first, count;
};

void list_tiles(const std::vector<Run> &runs, int heads_served, int max_queries, std::vector<QueryTile> &tiles) {
    tiles.clear();
    for (const Run &run : runs)
        split_evenly(static_cast<int>(run.windows.size()) * heads_served, max_queries,
                     [&](int first, int count) { tiles.push_back({&run, first, count}); });
}

Query query_at(const Tensor *node, int64_t token, int64_t head, Window window) {
    const Tensor *q = node->src[0];
    const Tensor *sinks = node->src[4];
    return {
        reinterpret_cast<const float *>(q->data + token % q->ne[1] * q->nb[1] + head * q->nb[2] +
                                        token / q->ne[1] * q->nb[3]),
        reinterpret_cast<float *>(node->data + head * node->nb[1] + token * node->nb[2]),
        window,
        sinks ? reinterpret_cast<const float *>(sinks->data)[head] : -std::numeric_limits<float>::infinity(),
    };
}

void run_attention(Session &session, Tensor *node, Worker worker) {
    const auto params = params_of<Params>(node);
    const auto heads_served = static_cast<int>(node->src[0]->ne[2] / params.keys->heads);
    thread_local std::vector<QueryTile> tiles;
    thread_local std::vector<float> scores;
    list_tiles(*params.runs, heads_served, session.isa.tile_tokens, tiles);

    session.team.share(worker, params.keys->heads * tiles.size(), [&](int64_t unit) {
        const int64_t head = unit / tiles.size();
        const auto [run, first, count] = tiles[unit % tiles.size()];
        Query queries[kMaxTileTokens];
        for (int i = 0; i < count; i++) {
            const int token = (first + i) / heads_served;
            queries[i] = query_at(node, run->first_token + token, head * heads_served + (first + i) % heads_served,
                                  run->windows[token]);
        }
        // With room for the vector that pads the softmax.
        const size_t row_floats = (run->cells.size() / kWidestVector + 2) * kWidestVector;
        if (scores.size() < row_floats * count)
            scores.resize(row_floats * count);
        params.keys->kernels->attend[count - 1]({queries, params.keys->head(head), params.values->head(head),
                                                 run->cells.data(), run->extras.data(), params.scale, params.softcap,
                                                 scores.data(), row_floats});
    });
}

// Gives the node this batch's cells. Layers that share a mask share their runs.
void prepare(Session &session, Tensor *node) {
    auto params = params_of<Params>(node);
    if (session.runs_are_spent)
        session.runs.clear();
    session.runs_are_spent = false;
    const auto [entry, is_new] = session.runs.try_emplace(node->src[3]);
    if (is_new)
        entry->second = find_runs(*params.keys, node->src[3], node->src[5]);
    params.runs = &entry->second;
    set_params(node, params);
}

constexpr Operation kAttention = {run_attention, prepare};

}  // namespace

bool take_attention(Session &session, Tensor *node) {
    const Tensor *q = node->src[0];
    const Tensor *k = node->src[1];
    const Tensor *v = node->src[2];
    const Tensor *mask = node->src[3];
    const auto options = options_of<Options>(node);
    if (options.alibi != 0 || session.format_of(q) != Format::F32 || k->ne[2] != v->ne[2] || k->type != v->type)
        return false;
    // The mask is read before the graph runs, so it must be one of the graph's inputs, which hold only 0 and -inf.
    if (!mask || mask->op != session.ids.ops.none || session.format_of(mask) != Format::F16)
        return false;
    if (mask->ne[1] != q->ne[1] || mask->ne[2] != 1 || mask->ne[3] != q->ne[3])
        return false;
    Cache *keys = cache_behind(session, k);
    Cache *values = cache_behind(session, v);
    if (keys == values || !can_take_cache(keys, k, Cache::Role::Keys) ||
        !can_take_cache(values, v, Cache::Role::Values))
        return false;
    take_cache(session, *keys, k, Cache::Role::Keys);
    take_cache(session, *values, v, Cache::Role::Values);
    set_params(node, Params{nullptr, keys, values, options.scale, options.softcap});
    add_link(session, node, kAttention);
    return true;
}

}  // namespace localspec
