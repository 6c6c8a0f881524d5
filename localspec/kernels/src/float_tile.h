// F32, F16 and BF16 weights times tokens. Each row and token has one accumulator, so tiling cannot change a sum.
#pragma once

#include "isa.h"
#include "inline.h"

namespace localspec {
namespace {

// One vector of a row times one of a token, as floats.
template <class V, Format F> struct FloatStep {
    using Operand = typename V::Floats;
    static constexpr int kWeightBytes = layout_of(F).file_bytes;
    static constexpr int kInputBytes = 4;
    static constexpr int kColumns = V::kLanes;

    static LOCALSPEC_INLINE Operand load_weights(const char *weights) {
        if constexpr (F == Format::F16)
            return V::load_f16(weights);
        else if constexpr (F == Format::BF16)
            return V::load_bf16(weights);
        else
            return load_inputs(weights);
    }
    static LOCALSPEC_INLINE Operand load_inputs(const char *inputs) {
        return V::load(reinterpret_cast<const float *>(inputs));
    }
    static LOCALSPEC_INLINE Operand add(Operand sum, Operand weights, Operand inputs) {
        return V::mul_add(weights, inputs, sum);
    }
};

template <class V, class Step> struct Unquantized {
    using Floats = typename V::Floats;
    static constexpr int kBytes = Step::kWeightBytes;
    static constexpr int kSums = V::kRegisters * 3 / 4;
    static constexpr int kMaxTokens = kBytes == 4 || kSums > 12 ? 6 : 4;
    static constexpr int kBestTokens = kMaxTokens == 6 ? 4 : 3;

    template <int Rows, int N> static void tile(const FloatTask &task, int64_t row, int token) {
        const char *weights = task.weights + row * task.row_bytes;
        const size_t row_bytes = task.row_bytes;
        const char *inputs[N];
        Floats sums[Rows][N];
        UNROLLED_FOR (int t = 0; t < N; t++) {
            inputs[t] = static_cast<const char *>(task.inputs[token + t]);
            UNROLLED_FOR (int r = 0; r < Rows; r++)
                sums[r][t] = V::splat(0);
        }
        for (int64_t c = 0; c < task.columns; c += Step::kColumns) {
            // Near its end, a row fetches the start of the one that takes its place in the next tile.
            constexpr size_t distance = V::kWeightPrefetchBytes;
            const size_t ahead = distance + (c * kBytes + distance < row_bytes ? 0 : (Rows - 1) * row_bytes);
            UNROLLED_FOR (int r = 0; r < Rows; r++) {
                V::prefetch_weights(reinterpret_cast<uintptr_t>(weights + r * row_bytes + c * kBytes) + ahead);
                const auto w = Step::load_weights(weights + r * row_bytes + c * kBytes);
                UNROLLED_FOR (int t = 0; t < N; t++)
                    sums[r][t] = Step::add(sums[r][t], w, Step::load_inputs(inputs[t] + c * Step::kInputBytes));
            }
        }
        UNROLLED_FOR (int t = 0; t < N; t++)
            UNROLLED_FOR (int r = 0; r < Rows; r++)
                task.outputs[token + t][row + r] = V::sum_of(sums[r][t]);
    }

    template <int N> static void all_rows(const FloatTask &task, int token) {
        constexpr int rows = N <= 3 ? 4 : kSums / N;  // the sums must fit in registers
        int64_t row = task.first_row;
        for (; row + rows <= task.end_row; row += rows)
            tile<rows, N>(task, row, token);
        for (; row < task.end_row; row++)
            tile<1, N>(task, row, token);
    }

    // A few tokens take one pass, which memory limits. Many take the tile that loads and converts the least.
    static void multiply(const FloatTask &task) {
        int token = 0;
        for (; task.tokens - token > kMaxTokens; token += kBestTokens)
            all_rows<kBestTokens>(task, token);
        unroll<kMaxTokens>([&](auto less_one) LOCALSPEC_LAMBDA {
            if (task.tokens - token == less_one + 1)
                all_rows<decltype(less_one)::value + 1>(task, token);
        });
    }
};

}  // namespace
}  // namespace localspec
