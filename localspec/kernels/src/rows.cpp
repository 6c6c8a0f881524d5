// The small operations between products, taken over so that a chain runs through them.
//
// Some round differently from ggml's. So whether a node is taken must not depend on the batch's width.
#include <cmath>

#include "session.h"

namespace localspec {
namespace {

struct RowIndex {
    int64_t at[4];  // along each axis but the first

    // A smaller tensor is repeated.
    float *in(const Tensor *tensor) const {
        char *row = tensor->data;
        for (int axis = 1; axis < 4; axis++)
            row += (at[axis] < tensor->ne[axis] ? at[axis] : at[axis] % tensor->ne[axis]) * tensor->nb[axis];
        return reinterpret_cast<float *>(row);
    }
};

template <class Use> void for_own_rows(const Tensor *node, Worker worker, Use &&use) {
    const int64_t *ne = node->ne;
    const int64_t rows = ne[1] * ne[2] * ne[3];
    const int64_t first = worker.share_begin(rows, worker.index);
    RowIndex row = {{0, first % ne[1], first / ne[1] % ne[2], first / ne[1] / ne[2]}};
    for (int64_t left = worker.share_begin(rows, worker.index + 1) - first; left > 0; left--) {
        use(row);
        for (int axis = 1; axis < 4 && ++row.at[axis] == ne[axis]; axis++)
            row.at[axis] = 0;
    }
}

template <RowKernels::Combine RowKernels::*Kernel> void combine(Session &session, Tensor *node, Worker worker) {
    for_own_rows(node, worker, [&](const RowIndex &row) {
        (session.isa.rows.*Kernel)(row.in(node->src[0]), row.in(node->src[1]), row.in(node), node->ne[0]);
    });
}

// By one factor for each row, as an expert's weight is.
void weigh(Session &session, Tensor *node, Worker worker) {
    for_own_rows(node, worker, [&](const RowIndex &row) {
        session.isa.rows.scale(row.in(node->src[0]), *row.in(node->src[1]), row.in(node), node->ne[0]);
    });
}

void scale(Session &session, Tensor *node, Worker worker) {
    for_own_rows(node, worker, [&](const RowIndex &row) {
        session.isa.rows.scale(row.in(node->src[0]), params_of<float>(node), row.in(node), node->ne[0]);
    });
}

void normalize(Session &session, Tensor *node, Worker worker) {
    const auto epsilon = params_of<float>(node);
    for_own_rows(node, worker, [&](const RowIndex &row) {
        session.isa.rows.normalize(row.in(node->src[0]), epsilon, row.in(node), node->ne[0]);
    });
}

// Split by column, like the products on either side, so that values stay in the core that made them.
void gate(Session &session, Tensor *node, Worker worker) {
    const int64_t vectors = node->ne[0] / kWidestVector;
    const int64_t begin = worker.share_begin(vectors, worker.index) * kWidestVector;
    const int64_t end = worker.share_begin(vectors, worker.index + 1) * kWidestVector;
    for_own_rows(node, {0, 1}, [&](const RowIndex &row) {
        session.isa.rows.gate(row.in(node->src[0]) + begin, row.in(node->src[1]) + begin, params_of<Activation>(node),
                              row.in(node) + begin, end - begin);
    });
}

// ROPE's own op_params.
struct RopeOptions {
    int32_t unused, size, mode, unused_too[2];
    float base, angle_scale, yarn_share, length;
    int32_t for_yarn_and_sections[6], offset;
};

struct Rotation {
    int32_t size;
    bool pairs_halves;  // an element turns with its like in the other half, not with its neighbour
    float angle_step, angle_scale, length;
};

void rotate(Session &, Tensor *node, Worker worker) {
    const auto rotation = params_of<Rotation>(node);
    const auto *positions = reinterpret_cast<const int32_t *>(node->src[1]->data);
    const auto *divisors = node->src[2] ? reinterpret_cast<const float *>(node->src[2]->data) : nullptr;
    const int pairs = rotation.size / 2;
    const int stride = rotation.pairs_halves ? 1 : 2;
    const int partner = rotation.pairs_halves ? pairs : 1;
    float cosines[kMaxHead / 2], sines[kMaxHead / 2];
    int64_t token = -1;
    for_own_rows(node, worker, [&](const RowIndex &row) {
        if (row.at[2] != token) {
            // Stepped in floats as ggml does, since far into a text another rounding would be another angle.
            token = row.at[2];
            auto angle = static_cast<float>(positions[token]);
            for (int i = 0; i < pairs; i++, angle *= rotation.angle_step) {
                const float scaled = rotation.angle_scale * (divisors ? angle / divisors[i] : angle);
                cosines[i] = std::cos(scaled) * rotation.length;
                sines[i] = std::sin(scaled) * rotation.length;
            }
        }
        const float *in = row.in(node->src[0]);
        float *out = row.in(node);
        for (int i = 0; i < pairs; i++) {
            const float x = in[i * stride];
            const float y = in[i * stride + partner];
            out[i * stride] = x * cosines[i] - y * sines[i];
            out[i * stride + partner] = x * sines[i] + y * cosines[i];
        }
        for (int64_t i = rotation.size; i < node->ne[0]; i++)
            out[i] = in[i];
    });
}

constexpr Operation kAdd = {combine<&RowKernels::add>, nullptr, true};
constexpr Operation kMultiply = {combine<&RowKernels::multiply>, nullptr, true};
constexpr Operation kWeigh = {weigh, nullptr, true};
constexpr Operation kScale = {scale, nullptr, true};
constexpr Operation kNormalize = {normalize, nullptr, true};
constexpr Operation kRotate = {rotate, nullptr, true};
constexpr Operation kGate = {gate};

// Each of these gives the node its params and returns its operation, or null to leave it to ggml.
const Operation *as_rotation(Tensor *node) {
    constexpr int kNeighbours = 0;  // GGML_ROPE_TYPE_NORMAL and _NEOX
    constexpr int kHalves = 2;
    const auto options = options_of<RopeOptions>(node);
    if ((options.mode != kNeighbours && options.mode != kHalves) || options.yarn_share != 0 || options.offset != 0)
        return nullptr;
    if (options.size <= 0 || options.size % 2 != 0 || options.size > std::min<int64_t>(node->ne[0], kMaxHead))
        return nullptr;
    const float angle_step = std::pow(options.base, -2.f / static_cast<float>(options.size));
    set_params(node, Rotation{options.size, options.mode == kHalves, angle_step, options.angle_scale, options.length});
    return &kRotate;
}

const Operation *as_scaling(Tensor *node) {
    struct Options {
        float factor, bias;
    };
    const auto options = options_of<Options>(node);
    if (options.bias != 0)
        return nullptr;
    set_params(node, options.factor);
    return &kScale;
}

const Operation *as_gate(Tensor *node) {
    constexpr int kGelu = 1;  // enum ggml_glu_op
    constexpr int kSilu = 2;
    const auto kind = options_of<int32_t>(node);
    if (kind != kGelu && kind != kSilu)
        return nullptr;
    set_params(node, kind == kSilu ? Activation{1, 0} : Activation{1.5957691f, 1.5957691f * 0.044715f});
    return &kGate;
}

const Operation *as_row_operation(const Session &session, Tensor *node) {
    const OpIds &ops = session.ids.ops;
    const auto has_whole_rows = [&](const Tensor *tensor) {
        return tensor && session.format_of(tensor) == Format::F32 && tensor->nb[0] == sizeof(float) &&
               tensor->ne[0] == node->ne[0];
    };
    if (node->ne[0] % kWidestVector != 0 || !has_whole_rows(node) || !has_whole_rows(node->src[0]))
        return nullptr;
    if (node->op == ops.rope)
        return as_rotation(node);
    if (node->op == ops.rms_norm) {
        set_params(node, options_of<float>(node));
        return &kNormalize;
    }
    if (node->op == ops.scale)
        return as_scaling(node);
    if (node->op == ops.mul && node->src[1]->ne[0] == 1 && session.format_of(node->src[1]) == Format::F32)
        return &kWeigh;
    if (!has_whole_rows(node->src[1]))
        return nullptr;
    return node->op == ops.add   ? &kAdd
           : node->op == ops.mul ? &kMultiply
           : node->op == ops.glu ? as_gate(node)
                                 : nullptr;
}

}  // namespace

bool take_row_operation(Session &session, Tensor *node) {
    const Operation *operation = as_row_operation(session, node);
    if (operation)
        add_link(session, node, *operation);
    return operation != nullptr;
}

}  // namespace localspec
