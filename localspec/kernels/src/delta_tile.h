// The arithmetic of recurrent layers, for any instruction set `V`. Tokens are taken one by one, so a batch cannot show.
#pragma once

#include "inline.h"
#include "isa.h"

namespace localspec {
namespace {

template <class V> struct Recurrent {
    using Floats = typename V::Floats;
    // The rows of a state are independent. This many are worked on together, which hides their sums' latency.
    static constexpr int kRows = 4;

    // The one place where a state changes, so that a replay gives the same bits.
    static LOCALSPEC_INLINE Floats updated(Floats state, Floats decay, Floats key, Floats delta) {
        return V::mul_add(key, delta, V::mul(state, decay));
    }

    static LOCALSPEC_INLINE void delta_step(const DeltaToken &token, int row, int size, const float *in, float *out) {
        Floats sums[kRows];
        Floats deltas[kRows];
        UNROLLED_FOR (int r = 0; r < kRows; r++)
            sums[r] = V::splat(0);
        for (int i = 0; i < size; i += V::kLanes)
            UNROLLED_FOR (int r = 0; r < kRows; r++)
                sums[r] = V::mul_add(V::load(in + r * size + i), V::load(token.key + i), sums[r]);
        UNROLLED_FOR (int r = 0; r < kRows; r++) {
            const float delta = (token.value[row + r] - token.decay * V::sum_of(sums[r])) * token.beta;
            if (token.deltas)
                token.deltas[row + r] = delta;
            deltas[r] = V::splat(delta);
            sums[r] = V::splat(0);
        }
        const Floats decay = V::splat(token.decay);
        for (int i = 0; i < size; i += V::kLanes)
            UNROLLED_FOR (int r = 0; r < kRows; r++) {
                const Floats state = updated(V::load(in + r * size + i), decay, V::load(token.key + i), deltas[r]);
                V::store(out + r * size + i, state);
                sums[r] = V::mul_add(state, V::load(token.query + i), sums[r]);
            }
        UNROLLED_FOR (int r = 0; r < kRows; r++)
            token.output[row + r] = V::sum_of(sums[r]) * token.scale;
    }

    static void delta_rule(const float *state, int size, const DeltaToken *tokens, int count) {
        float scratch[kRows * kMaxHead];
        for (int row = 0; row < size; row += kRows) {
            const float *in = state + row * size;
            for (int t = 0; t < count; t++) {
                float *out = tokens[t].state ? tokens[t].state + row * size : scratch;
                delta_step(tokens[t], row, size, in, out);
                in = out;
            }
        }
    }

    static void replay(const float *state, int size, const float *updates, int count, float *out) {
        for (int row = 0; row < size; row++)
            for (int i = 0; i < size; i += V::kLanes) {
                V::prefetch_weights(reinterpret_cast<uintptr_t>(state + row * size + i) + V::kWeightPrefetchBytes);
                Floats values = V::load(state + row * size + i);
                const float *update = updates;
                for (int t = 0; t < count; t++, update += update_floats(size))
                    values =
                        updated(values, V::splat(update[2 * size]), V::load(update + i), V::splat(update[size + row]));
                V::store(out + row * size + i, values);
            }
    }

    static void convolve(const float *inputs, const float *weights, int taps, int tokens, float *out, size_t stride) {
        for (int t = 0; t < tokens; t++)
            UNROLLED_FOR (int i = 0; i < kWidestVector; i += V::kLanes) {
                Floats sum = V::splat(0);
                for (int tap = 0; tap < taps; tap++)
                    sum = V::mul_add(V::load(inputs + (t + tap) * kWidestVector + i),
                                     V::load(weights + tap * kWidestVector + i), sum);
                V::store(out + t * stride + i, sum);
            }
    }
};

}  // namespace
}  // namespace localspec
