// SET_ROWS on a KV cache as a custom operation, and the decision to take a cache over.
#include <utility>

#include "session.h"

namespace localspec {
namespace {

const int64_t *cells_of(const Tensor *write) { return reinterpret_cast<const int64_t *>(write->src[1]->data); }

void run_write(Session &, Tensor *node, Worker worker) {
    const Cache &cache = *params_of<Cache *>(node);
    const auto store = cache.role == Cache::Role::Keys ? cache.kernels->store_key : cache.kernels->store_value;
    const Tensor *rows = node->src[0];
    for (int64_t head = worker.share_begin(cache.heads, worker.index);
         head < worker.share_begin(cache.heads, worker.index + 1); head++)
        for (int64_t t = 0; t < rows->ne[1]; t++)
            store(reinterpret_cast<const float *>(rows->data + t * rows->nb[1]) + head * cache.head_size,
                  cache.head(head), static_cast<int>(cells_of(node)[t]));
}

void note_write(Session &, Tensor *node) {
    Cache &cache = *params_of<Cache *>(node);
    for (int64_t t = 0; t < node->src[1]->ne[0]; t++)
        cache.written_at.at(cells_of(node)[t]) = ++cache.clock;
}

constexpr Operation kWrite = {run_write, note_write};

void take_write(Session &session, Tensor *node, Cache &cache) {
    set_params(node, &cache);
    add_link(session, node, kWrite);
}

// Whole F32 rows into a whole cache of a covered type, at cells that are known before the graph runs.
bool is_plain_write(const Session &session, const Tensor *node) {
    const Tensor *cells = node->src[1];
    return session.isa.attention(session.format_of(node)) && session.format_of(node->src[0]) == Format::F32 &&
           node->data == node->view_src->data && node->ne[0] == node->view_src->ne[0] &&
           node->ne[1] == node->view_src->ne[1] && node->ne[1] % kCacheTile == 0 && node->ne[2] == 1 &&
           node->ne[3] == 1 && cells->op == session.ids.ops.none && cells->nb[0] == sizeof(int64_t);
}

}  // namespace

Cache *cache_behind(Session &session, const Tensor *tensor) {
    const auto found = tensor->view_src ? session.caches.find(tensor->view_src) : session.caches.end();
    return found == session.caches.end() ? nullptr : &found->second;
}

void leave_to_ggml(Session &session, Cache &cache) {
    if (cache.is_ours())
        session.failure = "the model uses its cache in a way that the kernels do not support";
    else
        cache.role = Cache::Role::LeftToGgml;
}

bool visit_cache_write(Session &session, Tensor *node) {
    const OpIds &ops = session.ids.ops;
    if (node->op != ops.set_rows || node->view_src->op != ops.none)
        return false;
    const auto [entry, is_new] = session.caches.try_emplace(node->view_src);
    Cache &cache = entry->second;
    if (!is_plain_write(session, node) || !(is_new || cache.is_ours())) {
        leave_to_ggml(session, cache);
        return true;
    }
    if (is_new) {
        cache.first_write = node;
        cache.data = node->data;
        cache.cell_bytes = node->nb[1];
        cache.kernels = session.isa.attention(session.format_of(node));
        cache.written_at.resize(node->ne[1]);
    } else {
        take_write(session, node, cache);
    }
    return true;
}

bool can_take_cache(const Cache *cache, const Tensor *view, Cache::Role role) {
    if (!cache || view->data != cache->data || view->ne[3] != 1 || view->ne[0] * view->ne[2] != view->view_src->ne[0])
        return false;
    if (view->nb[1] != view->view_src->nb[1] || view->ne[0] % kCacheTile != 0 || view->ne[0] > kMaxHead)
        return false;
    return cache->role == Cache::Role::Undecided || (cache->role == role && cache->head_size == view->ne[0]);
}

void take_cache(Session &session, Cache &cache, const Tensor *view, Cache::Role role) {
    if (cache.is_ours())
        return;
    cache.role = role;
    cache.head_size = view->ne[0];
    cache.heads = view->ne[2];
    // The first write lies behind us, so it is a chain by itself.
    Chain *open = std::exchange(session.open_chain, nullptr);
    take_write(session, cache.first_write, cache);
    session.open_chain = open;
    // llama.cpp may have cleared all of it (buffers.cpp). Giving the pages back means that only the context in use
    // takes memory.
    release_pages(cache.data, view->nb[1] * cache.written_at.size());
}

}  // namespace localspec
