// F32, F16 and BF16 weights times tokens. Each row and token has one accumulator, so tiling cannot change a sum.
#pragma once

#include "isa.h"
#include "inline.h"

namespace localspec {
namespace {

template <class V, Format F> struct Unquantized {
    using Floats = typename V::Floats;
    static constexpr int kRows = 4, kTokens = 3, kBytes = layout_of(F).file_bytes;

    static LOCALSPEC_INLINE Floats load(const char *weights) {
        if constexpr (F == Format::F16) return V::load_f16(weights);
        else if constexpr (F == Format::BF16) return V::load_bf16(weights);
        else return V::load(reinterpret_cast<const float *>(weights));
    }

    template <int Rows, int N> static void tile(const FloatTask &task, int64_t row, int token) {
        const char *weights = task.weights + row * task.row_bytes;
        const size_t row_bytes = task.row_bytes;
        const float *inputs[N];
        Floats sums[Rows][N];
        UNROLLED for (int t = 0; t < N; t++) {
            inputs[t] = task.inputs[token + t];
            UNROLLED for (int r = 0; r < Rows; r++) sums[r][t] = V::splat(0);
        }
        uintptr_t ahead = reinterpret_cast<uintptr_t>(weights) + Rows * row_bytes;
        for (int64_t c = 0; c < task.columns; c += V::kLanes, ahead += Rows * V::kLanes * kBytes) {
            UNROLLED for (int line = 0; line < Rows * V::kLanes * kBytes; line += 64) V::prefetch(ahead + line);
            UNROLLED for (int r = 0; r < Rows; r++) {
                const Floats w = load(weights + r * row_bytes + c * kBytes);
                UNROLLED for (int t = 0; t < N; t++) sums[r][t] = V::mul_add(w, V::load(inputs[t] + c), sums[r][t]);
            }
        }
        UNROLLED for (int t = 0; t < N; t++)
            UNROLLED for (int r = 0; r < Rows; r++) task.outputs[token + t][row + r] = V::sum_of(sums[r][t]);
    }

    template <int N> static void all_rows(const FloatTask &task, int token) {
        int64_t row = task.first_row;
        for (; row + kRows <= task.end_row; row += kRows) tile<kRows, N>(task, row, token);
        for (; row < task.end_row; row++) tile<1, N>(task, row, token);
    }

    static void multiply(const FloatTask &task) {
        int token = 0;
        for (; token + kTokens <= task.tokens; token += kTokens) all_rows<kTokens>(task, token);
        if (task.tokens - token == 2) all_rows<2>(task, token);
        if (task.tokens - token == 1) all_rows<1>(task, token);
    }
};

}  // namespace
}  // namespace localspec
