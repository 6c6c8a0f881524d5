// A stripe of quantized weights times a few tokens, for any instruction set `V`. formats.h has the layout.
#pragma once

#include "isa.h"
#include "inline.h"

namespace localspec {
namespace {

// `Bits` is 8 for weights that `unpack` has spread out to a byte each.
template <class V, Format F, int Bits = layout_of(F).bits> struct Quantized {
    using Floats = typename V::Floats;
    using Ints = typename V::Ints;
    static constexpr Layout L = layout_of(F);
    using Dot = typename V::template Dot<L.magnitude()>;

    static constexpr int kVectors = V::kStripeVectors;
    static constexpr int kRows = V::kLanes * kVectors;
    static constexpr int kColumns = L.columns();
    static constexpr int kGroups = L.groups();
    static constexpr int kInputBytes = L.input_bytes();
    static constexpr int kWordsAt = kColumns;
    static constexpr int kScaleAt = kInputBytes - 4;
    static constexpr int kGroupSteps = L.group_columns / kStepColumns;
    // A run is the steps summed before the sum is widened and scaled.
    static constexpr int kRunSteps = Dot::kMaxSteps < kGroupSteps ? Dot::kMaxSteps : kGroupSteps;
    static_assert(L.zero == 0 || kRunSteps == kGroupSteps, "a group's offset is applied once");
    // For sums, totals and planes. Left to choose, compilers then spill what is used more often than the totals.
    template <int N>
    static constexpr bool kIsShortOfRegisters =
        (2 * N + (Bits > 4 && Bits == L.bits ? 3 : 1)) * kVectors > V::kRegisters;

    // Activations become int8. Each group also gets what cancels the weights' zero, or multiplies their min.
    static void quantize(const float *values, int spans, uint8_t *out, size_t stride) {
        for (int s = 0; s < spans; s++, values += kColumns, out += stride) {
            const float top = largest_magnitude<V>(values, kColumns);
            const float scale = top / 127;
            const Floats inverse = V::splat(top > 1e-30f ? 127 / top : 0);
            for (int c = 0; c < kColumns; c += kBlockColumns)
                V::round_block(values + c, inverse, out + c);
            write(out + kScaleAt, scale);
            for (int g = 0; g < kGroups; g++) {
                const uint8_t *group = out + g * L.group_columns;
                if constexpr (!L.has_min)
                    write(out + kWordsAt + 4 * g, Dot::template offset<L.group_columns>(group, L.zero));
                else if constexpr (L.blocks == 1)
                    write(out + kWordsAt, scale * static_cast<float>(V::template sum_bytes<32>(group)));
                else
                    write(out + kWordsAt + 2 * g, static_cast<int16_t>(V::template sum_bytes<L.group_columns>(group)));
            }
        }
    }

    // The codes of one step. The inverse of `to_planes` in repack.cpp.
    template <int Step> static LOCALSPEC_INLINE Ints unpack_step(const uint8_t *block, size_t plane_stride) {
        const auto plane = [&](int index) LOCALSPEC_LAMBDA { return V::load_bytes(block + index * plane_stride); };
        if constexpr (Bits == 8) {
            return plane(Step);
        } else if constexpr (L.bits == 6) {
            constexpr int first = Step / 4 * 3;
            if constexpr (Step % 4 < 3)
                return V::template field<0, 0x3f>(plane(first + Step % 4));
            else
                return V::template field<0, 0x3f>(
                    V::differ(V::differ(V::template shift<6>(plane(first)), V::template shift<4>(plane(first + 1))),
                              V::template shift<2>(plane(first + 2))));
        } else {
            constexpr int low = L.bits & ~1;
            constexpr int per_plane = 8 / low;
            const Ints codes = V::template field<Step % per_plane * low, (1 << low) - 1>(plane(Step / per_plane));
            if constexpr (L.bits > low)
                return V::either(codes, V::template field<Step - low, (1 << low)>(plane(low)));
            else if constexpr (L.table == Table::None)
                return codes;
            else
                return V::look_up(L.table == Table::Fp4 ? kFp4Codes : kNonLinearCodes, codes);
        }
    }

    // Adds one block's integer products to `totals`. `inputs` and `words` are the first token's, for this block.
    template <int N>
    static LOCALSPEC_INLINE void add_block(const uint8_t *block, size_t plane_stride, const uint8_t *group_scales,
                                           const uint8_t *inputs, const uint8_t *words, Ints (&totals)[N][kVectors]) {
        Ints sums[N][kVectors];
        unroll<kBlockSteps>([&](auto index) LOCALSPEC_LAMBDA {
            constexpr int step = decltype(index)::value;
            constexpr int group = step / kGroupSteps;
            typename Dot::Weights weights[kVectors];
            UNROLLED_FOR (int v = 0; v < kVectors; v++)
                weights[v] = Dot::prepare(unpack_step<step>(block + 4 * V::kLanes * v, plane_stride));
            UNROLLED_FOR (int t = 0; t < N; t++) {
                const auto input = V::splat_word(inputs + t * kInputBytes + step * kStepColumns);
                UNROLLED_FOR (int v = 0; v < kVectors; v++) {
                    if constexpr (step % kRunSteps)
                        sums[t][v] = Dot::add(sums[t][v], weights[v], input);
                    else if constexpr (L.zero && Dot::kNeedsOffset)
                        sums[t][v] = Dot::add(V::splat_word(words + t * kInputBytes + 4 * group), weights[v], input);
                    else
                        sums[t][v] = Dot::first(weights[v], input);
                }
            }
            if constexpr ((step + 1) % kRunSteps == 0) {
                UNROLLED_FOR (int v = 0; v < kVectors; v++) {
                    if constexpr (L.has_group_scales()) {
                        const Ints scales =
                            Dot::template load_scales<!L.has_min>(group_scales + group * kRows + v * V::kLanes);
                        UNROLLED_FOR (int t = 0; t < N; t++) {
                            totals[t][v] = V::add_ints(totals[t][v], Dot::widen(sums[t][v], scales));
                            if constexpr (kIsShortOfRegisters<N>)
                                keep_in_memory(totals[t][v]);
                        }
                    } else {
                        UNROLLED_FOR (int t = 0; t < N; t++)
                            totals[t][v] = V::add_ints(totals[t][v], Dot::widen(sums[t][v]));
                    }
                }
            }
        });
    }

    // Scales one span's integer totals and adds them to `results`.
    template <int N>
    static LOCALSPEC_INLINE void add_span(const uint8_t *header, const uint8_t *inputs,
                                          const Ints (&totals)[N][kVectors], Floats (&results)[N][kVectors]) {
        UNROLLED_FOR (int v = 0; v < kVectors; v++) {
            load_afresh(inputs);
            const uint8_t *halves = header + 2 * V::kLanes * v;
            const Floats scale = F == Format::MXFP4 ? V::load_bf16(halves) : V::load_f16(halves);
            const Floats min = L.has_min ? V::load_f16(halves + 2 * kRows) : scale;
            constexpr int pairs = L.has_min && L.has_group_scales() ? kGroups / 2 : 0;
            constexpr int mins_at = L.group_mins_at();
            Ints group_mins[pairs + 1];
            UNROLLED_FOR (int p = 0; p < pairs; p++)
                group_mins[p] = V::load_pairs(halves + (mins_at + 2 * p) * kRows);
            UNROLLED_FOR (int t = 0; t < N; t++) {
                const uint8_t *input = inputs + t * kInputBytes;
                Floats product = V::mul(V::to_floats(totals[t][v]), scale);
                if constexpr (pairs > 0) {
                    Ints mins = V::zero_ints();
                    UNROLLED_FOR (int p = 0; p < pairs; p++)
                        mins = V::add_pairs(mins, group_mins[p], V::splat_word(input + kWordsAt + 4 * p));
                    product = V::mul_sub_from(V::to_floats(mins), min, product);
                } else if constexpr (L.has_min) {
                    results[t][v] = V::mul_add(min, V::splat(read<float>(input + kWordsAt)), results[t][v]);
                }
                results[t][v] = V::mul_add(product, V::splat(read<float>(input + kScaleAt)), results[t][v]);
            }
        }
    }

    template <int N> static void multiply(const StripeTask &task) {
        constexpr int header_bytes = L.header_bytes() * kRows;
        constexpr int scales_at = L.group_scales_at() * kRows;
        constexpr int block_groups = kBlockColumns / L.group_columns;
        const uint8_t *header = task.weights.headers;
        const uint8_t *block = task.weights.first_plane;
        const uint8_t *inputs = task.inputs;
        const size_t plane_stride = task.weights.plane_stride;

        Floats results[N][kVectors];
        UNROLLED_FOR (int t = 0; t < N; t++)
            UNROLLED_FOR (int v = 0; v < kVectors; v++)
                results[t][v] = V::splat(0);
        for (int s = task.spans; s > 0; s--, header += header_bytes, inputs += N * kInputBytes) {
            Ints totals[N][kVectors];
            UNROLLED_FOR (int t = 0; t < N; t++)
                UNROLLED_FOR (int v = 0; v < kVectors; v++)
                    totals[t][v] = V::zero_ints();
            UNROLLED_FOR (int line = 0; line < header_bytes; line += 64)
                V::prefetch_weights(reinterpret_cast<uintptr_t>(header) + V::kWeightPrefetchBytes + line);
            ROLLED_FOR (int b = 0; b < L.blocks; b++, block += 4 * kRows) {
                if constexpr (Bits == L.bits)
                    UNROLLED_FOR (int p = 0; p < Bits; p++)
                        UNROLLED_FOR (int line = 0; line < 4 * kRows; line += 64)
                            V::prefetch_weights(reinterpret_cast<uintptr_t>(block) + p * plane_stride +
                                                V::kWeightPrefetchBytes + line);
                add_block<N>(block, plane_stride, header + scales_at + b * block_groups * kRows,
                             inputs + b * kBlockColumns, inputs + kWordsAt + 4 * b * block_groups, totals);
            }
            add_span<N>(header, inputs, totals, results);
        }
        UNROLLED_FOR (int t = 0; t < N; t++)
            UNROLLED_FOR (int v = 0; v < kVectors; v++)
                V::store(task.outputs[t] + task.first_row + v * V::kLanes, results[t][v]);
    }

    static void unpack(Stripe weights, int blocks, Stripe out) {
        for (int at = 0; at < blocks * 4 * kRows; at += 4 * V::kLanes)
            unroll<kBlockSteps>([&](auto step) LOCALSPEC_LAMBDA {
                write(out.first_plane + step * out.plane_stride + at,
                      unpack_step<decltype(step)::value>(weights.first_plane + at, weights.plane_stride));
            });
    }

    template <int... N> static constexpr QuantizedKernels kernels(std::integer_sequence<int, N...>) {
        if constexpr (L.bits == 8) {
            return {quantize, nullptr, {}, {multiply<N + 1>...}};
        } else {
            using Unpacked = Quantized<V, F, 8>;
            return {quantize,
                    unpack,
                    {Unpacked::template multiply<kWideTileTokens>, Unpacked::template multiply<kWideTileTokens - 1>},
                    {multiply<N + 1>...}};
        }
    }
};

}  // namespace
}  // namespace localspec
