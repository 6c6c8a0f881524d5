// The short convolution of recurrent layers as custom operations: joining its input, SSM_CONV, and keeping its windows.
//
// These tensors have a row of a few floats for each of thousands of channels, which suits none of ggml's loops.
#include <algorithm>

#include "session.h"

namespace localspec {
namespace {

constexpr int kMaxTaps = 16;
constexpr int kTokensAtOnce = 32;

float *at(const Tensor *tensor, int64_t i0, int64_t i1, int64_t i2, int64_t i3 = 0) {
    return reinterpret_cast<float *>(tensor->data + i0 * tensor->nb[0] + i1 * tensor->nb[1] + i2 * tensor->nb[2] +
                                     i3 * tensor->nb[3]);
}

// Calls `use(sequence, first_channel)` for this worker's blocks of `kWidestVector` channels.
template <class Use> void for_own_channels(int64_t channels, int64_t sequences, Worker worker, Use &&use) {
    const int64_t blocks = channels / kWidestVector;
    const int64_t end = worker.share_begin(blocks, worker.index + 1);
    for (int64_t sequence = 0; sequence < sequences; sequence++)
        for (int64_t block = worker.share_begin(blocks, worker.index); block < end; block++)
            use(sequence, block * kWidestVector);
}

// A column of a block of channels, between any two strides in bytes.
void copy_column(const float *from, size_t from_stride, float *to, size_t to_stride) {
    for (size_t channel = 0; channel < kWidestVector; channel++)
        to[channel * (to_stride / sizeof(float))] = from[channel * (from_stride / sizeof(float))];
}

void run_join(Session &, Tensor *node, Worker worker) {
    for_own_channels(node->ne[1], node->ne[2], worker, [&](int64_t sequence, int64_t channel) {
        float *out = at(node, 0, channel, sequence);
        for (const Tensor *part : {node->src[0], node->src[1]})
            for (int64_t column = 0; column < part->ne[0]; column++)
                copy_column(at(part, column, channel, sequence), part->nb[1], out++, node->nb[1]);
    });
}

void run_convolution(Session &session, Tensor *node, Worker worker) {
    const Tensor *inputs = node->src[0];
    const Tensor *filter = node->src[1];
    const auto taps = static_cast<int>(filter->ne[0]);
    float weights[kMaxTaps][kWidestVector];
    float columns[kMaxTaps + kTokensAtOnce][kWidestVector];
    for_own_channels(node->ne[0], node->ne[2], worker, [&](int64_t sequence, int64_t channel) {
        for (int tap = 0; tap < taps; tap++)
            copy_column(at(filter, tap, channel, 0), filter->nb[1], weights[tap], sizeof(float));
        for (int64_t first = 0; first < node->ne[1]; first += kTokensAtOnce) {
            const auto tokens = static_cast<int>(std::min<int64_t>(node->ne[1] - first, kTokensAtOnce));
            for (int column = 0; column < tokens + taps - 1; column++)
                copy_column(at(inputs, first + column, channel, sequence), inputs->nb[1], columns[column],
                            sizeof(float));
            session.isa.recurrent.convolve(columns[0], weights[0], taps, tokens, at(node, channel, first, sequence),
                                           node->nb[1] / sizeof(float));
        }
    });
}

// The axes are column, slot, channel and sequence.
void run_windows(Session &, Tensor *node, Worker worker) {
    const Tensor *windows = node->src[0];
    const auto *slots = reinterpret_cast<const int32_t *>(node->src[1]->data);
    for_own_channels(windows->ne[2], windows->ne[3], worker, [&](int64_t sequence, int64_t channel) {
        for (int64_t window = 0; window < windows->ne[1]; window++)
            for (int64_t column = 0; column < windows->ne[0]; column++)
                copy_column(at(windows, column, window, channel, sequence), windows->nb[2],
                            at(node, column, slots[window], channel, sequence), node->nb[2]);
    });
}

constexpr Operation kJoin = {run_join};
constexpr Operation kConvolution = {run_convolution};
constexpr Operation kWindows = {run_windows};

const Operation *as_convolution_part(const Session &session, const Tensor *node) {
    const OpIds &ops = session.ids.ops;
    const auto is_float = [&](const Tensor *tensor) { return session.format_of(tensor) == Format::F32; };
    if (node->op == ops.ssm_conv)
        return is_float(node->src[1]) && node->src[1]->ne[0] <= kMaxTaps && node->ne[0] % kWidestVector == 0
                   ? &kConvolution
                   : nullptr;
    if ((node->op != ops.concat && node->op != ops.set_rows) || !is_float(node) || !is_float(node->src[0]))
        return nullptr;
    if (node->op == ops.concat) {
        const bool joins_columns = options_of<int32_t>(node) == 0 && node->src[0]->ne[0] < kMaxTaps && node->ne[3] == 1;
        return joins_columns && node->ne[1] % kWidestVector == 0 ? &kJoin : nullptr;
    }
    const Tensor *slots = node->src[1];
    const bool has_one_list = slots->nb[0] == sizeof(int32_t) && slots->ne[1] * slots->ne[2] == 1;
    return has_one_list && node->ne[0] < kMaxTaps && node->ne[2] % kWidestVector == 0 ? &kWindows : nullptr;
}

}  // namespace

bool take_convolution_part(Session &session, Tensor *node) {
    const Operation *operation = as_convolution_part(session, node);
    if (operation)
        add_link(session, node, *operation);
    return operation != nullptr;
}

}  // namespace localspec
