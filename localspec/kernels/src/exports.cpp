// The C functions that Python calls (library.py), and the callback that llama.cpp calls.
#include <algorithm>
#include <exception>
#include <new>
#include <utility>

#include "buffers.h"
#include "cache_export.h"
#include "session.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

using namespace localspec;

namespace {

bool take_recurrent_part(Session &session, Tensor *node) {
    const OpIds &ops = session.ids.ops;
    if (node->op == ops.gated_delta_net)
        return take_delta_rule(session, node);
    if (node->op == ops.cpy)
        return take_state_store(session, node);
    if (node->op == ops.get_rows && take_state_gather(session, node))
        return true;
    // ggml may write to our states, but what it read would be wrong.
    if (states_behind(session, node->src[0]) && !states_behind(session, node))
        session.failure = "the model uses its state in a way that the kernels do not support";
    return take_convolution_part(session, node);
}

void offer(Session &session, Tensor *node) {
    const OpIds &ops = session.ids.ops;
    if (take_recurrent_part(session, node) || visit_cache_write(session, node))
        return;
    if (node->op == ops.flash_attn) {
        if (take_attention(session, node))
            return;
        session.left_to_ggml.insert("attention");
    } else if (node->op != ops.mul_mat && node->op != ops.mul_mat_id) {
        take_row_operation(session, node);
    } else if (!take_product(session, node)) {
        session.left_to_ggml.insert(node->src[0]->name);
    }
    for (const Tensor *source : node->src)
        if (Cache *cache = source ? cache_behind(session, source) : nullptr)
            leave_to_ggml(session, *cache);
}

// Beside a GPU we take only the products that the CPU was given, which are those whose results lie in host memory.
// Caches keep llama.cpp's layout, since the scheduler may copy any of them to the GPU.
void offer_beside_gpu(Session &session, Tensor *node) {
    const OpIds &ops = session.ids.ops;
    if ((node->op == ops.mul_mat || node->op == ops.mul_mat_id) && node->buffer && session.is_host(node->buffer))
        take_product(session, node);
}

// As ggml sees it.
bool has_work(const OpIds &ops, const Tensor *node) {
    const bool is_empty = std::find(node->ne, node->ne + 4, 0) != node->ne + 4;
    return (node->flags & kComputeFlag) && !is_empty && node->op != ops.view && node->op != ops.reshape &&
           node->op != ops.permute && node->op != ops.transpose;
}

void visit(Session &session, Tensor *node) {
    if (!has_work(session.ids.ops, node) || resume_chain(session, node))
        return;
    session.is_host ? offer_beside_gpu(session, node) : offer(session, node);
    if (!session.open_chain || session.open_chain->back().node != node)
        session.open_chain = nullptr;
}

}  // namespace

// For llama_context_params.cb_eval. It asks for no node's result, so the graph still runs in one piece.
EXPORT bool localspec_visit(Tensor *node, bool ask, void *user) {
    if (!ask)
        return true;
    Session &session = *static_cast<Session *>(user);
    try {
        visit(session, node);
        return false;
    } catch (const std::bad_alloc &) {
        session.failure = "out of memory";
    } catch (const std::exception &) {
        session.failure = "the kernels do not understand its attention mask";
    }
    // The graph may be used again, so nothing half made may stay.
    session.open_chain = nullptr;
    session.runs_are_spent = true;
    return false;
}

EXPORT bool localspec_can_run(const char *isa) { return find_isa(isa) != nullptr; }

EXPORT const char *localspec_format_name(int format) { return format < kFormats ? kLayouts[format].name : nullptr; }

// `weights_are_mapped` promises that they are in a read-only file mapping, whose pages may be dropped.
EXPORT Session *localspec_open(const char *name, const GgmlIds *ids, int threads, bool weights_are_mapped) {
    const Isa *isa = find_isa(name);
    return isa ? new Session(*isa, *ids, threads, weights_are_mapped) : nullptr;
}

EXPORT void localspec_share_with_gpu(Session *session, bool (*is_host)(void *)) { session->is_host = is_host; }

// `groups` are of 16 rows, in order.
EXPORT void localspec_set_shortlist(Session *session, int64_t rows, const int32_t *groups, int64_t count) {
    std::vector<int32_t> &stripes = session->shortlist.stripes;
    session->shortlist.rows = rows;
    stripes.resize(count);
    std::transform(groups, groups + count, stripes.begin(),
                   [&](int32_t group) { return group * 16 / session->isa.stripe_rows; });
    stripes.erase(std::unique(stripes.begin(), stripes.end()), stripes.end());
}

// Puts the recurrent states from that many tokens back where llama.cpp expects them, until
// `localspec_release_snapshots`.
EXPORT void localspec_write_out_states(Session *session, int slot) {
    for (auto &[cache, states] : session->states)
        states.write_out(session->isa, slot);
}

EXPORT void localspec_release_snapshots(Session *session) {
    for (auto &[cache, states] : session->states)
        states.release_snapshots();
}

// Null if there is no memory for it.
EXPORT CacheExport *localspec_begin_export(Session *session, const uint64_t *write_order, size_t count) try {
    return new CacheExport(*session, {write_order, write_order + count});
} catch (const std::bad_alloc &) {
    return nullptr;
}

EXPORT const uint64_t *localspec_write_order(const CacheExport *exported, size_t *count) {
    *count = exported->write_order().size();
    return exported->write_order().data();
}

EXPORT void localspec_end_export(CacheExport *exported) {
    exported->finish();
    delete exported;
}

EXPORT void localspec_zero_lazily(BufferType *type) { zero_lazily(type); }

EXPORT int localspec_repacked_matrices(const Session *session) { return static_cast<int>(session->matrices.size()); }

EXPORT void localspec_close(Session *session) { delete session; }

EXPORT const char *localspec_take_failure(Session *session) { return std::exchange(session->failure, nullptr); }

EXPORT const char *localspec_left_to_ggml(const Session *session, int index) {
    for (const std::string &name : session->left_to_ggml)
        if (index-- == 0)
            return name.c_str();
    return nullptr;
}

// Whether `product`, a MUL_MAT made by the loaded ggml, reads as it should through our `Tensor`.
EXPORT bool localspec_abi_matches(const GgmlIds *ids, const Tensor *product, const Tensor *weights, const Tensor *x,
                                  const char *data, const char *name, int64_t rows) {
    return product->op == ids->ops.mul_mat && product->src[0] == weights && product->src[1] == x && !product->src[2] &&
           product->flags == kComputeFlag && !product->view_src && product->data == data && product->name == name &&
           product->ne[0] == rows && product->nb[1] == rows * sizeof(float) &&
           product->type == ids->types[static_cast<int>(Format::F32)];
}
