// F32, F16 and BF16 weights times tokens. Each row and token has one accumulator, so tiling cannot change a sum.
#pragma once

#include "isa.h"
#include "inline.h"

namespace localspec {
namespace {

template <class V, Format F> struct Unquantized {
    using Floats = typename V::Floats;
    static constexpr int kBytes = layout_of(F).file_bytes, kMostTokens = kBytes == 4 ? 6 : 4, kBestTokens = kBytes == 4 ? 4 : 3;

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
        for (int64_t c = 0; c < task.columns; c += V::kLanes) {
            // Near its end, a row fetches the start of the one that takes its place in the next tile.
            const size_t ahead = kPrefetchBytes + (static_cast<size_t>(c * kBytes + kPrefetchBytes) < row_bytes ? 0 : (Rows - 1) * row_bytes);
            UNROLLED for (int r = 0; r < Rows; r++) {
                V::prefetch(reinterpret_cast<uintptr_t>(weights + r * row_bytes + c * kBytes) + ahead);
                const Floats w = load(weights + r * row_bytes + c * kBytes);
                UNROLLED for (int t = 0; t < N; t++) sums[r][t] = V::mul_add(w, V::load(inputs[t] + c), sums[r][t]);
            }
        }
        UNROLLED for (int t = 0; t < N; t++)
            UNROLLED for (int r = 0; r < Rows; r++) task.outputs[token + t][row + r] = V::sum_of(sums[r][t]);
    }

    template <int N> static void all_rows(const FloatTask &task, int token) {
        constexpr int rows = N <= 3 ? 4 : 12 / N;  // the sums must fit in registers
        int64_t row = task.first_row;
        for (; row + rows <= task.end_row; row += rows) tile<rows, N>(task, row, token);
        for (; row < task.end_row; row++) tile<1, N>(task, row, token);
    }

    // A few tokens take one pass, which memory limits. Many take the tile that loads and converts the least.
    static void multiply(const FloatTask &task) {
        int token = 0;
        for (; task.tokens - token > kMostTokens; token += kBestTokens) all_rows<kBestTokens>(task, token);
        unroll<kMostTokens>([&](auto less_one) LOCALSPEC_LAMBDA {
            if (task.tokens - token == less_one + 1) all_rows<decltype(less_one)::value + 1>(task, token);
        });
    }
};

}  // namespace
}  // namespace localspec
