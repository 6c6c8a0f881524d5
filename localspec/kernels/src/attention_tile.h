// Attention in three passes: scores, softmax, weighted values. A score depends on one query and one key, and both
// sums run over the query's own window in position order, so neither the batch nor the cells' order shows.
#pragma once

#include <math.h>

#include "cache_layouts.h"
#include "exponential.h"

namespace localspec {
namespace {

template <class V, class Cache> struct Attention {
    using Floats = typename V::Floats;
    static constexpr int kLanes = V::kLanes, kVectors = kCacheTile / kLanes;

    // `queries` has the N queries' first elements, then their second, and so on.
    template <int N> static LOCALSPEC_INLINE void score_tile(const float *queries, const CacheHead keys, int cell, float *out, size_t row_floats) {
        const uint8_t *tile = Cache::key_tile(keys, cell);
        Floats dots[N][kVectors];
        UNROLLED for (int q = 0; q < N; q++) UNROLLED for (int v = 0; v < kVectors; v++) dots[q][v] = V::splat(0);
        for (int i = 0; i < keys.size; i += 2, queries += 2 * N) {
            V::prefetch(reinterpret_cast<uintptr_t>(Cache::key_row(tile, i)) + kPrefetchBytes * 4);
            UNROLLED for (int j = 0; j < 2; j++) {
                Floats cells[kVectors];
                UNROLLED for (int v = 0; v < kVectors; v++) cells[v] = Cache::load_keys(keys, tile, i + j, v * kLanes);
                UNROLLED for (int q = 0; q < N; q++)
                    UNROLLED for (int v = 0; v < kVectors; v++) dots[q][v] = V::mul_add(cells[v], V::splat(queries[j * N + q]), dots[q][v]);
            }
        }
        UNROLLED for (int q = 0; q < N; q++) UNROLLED for (int v = 0; v < kVectors; v++) V::store(out + q * row_floats + v * kLanes, dots[q][v]);
    }

    template <int N> static void score(const AttentionTask &task, const int32_t *cells, int count) {
        const int size = task.keys.size;
        float queries[kMaxHead * N];
        for (int i = 0; i < size; i++) UNROLLED for (int q = 0; q < N; q++) queries[i * N + q] = task.queries[q].values[i] * task.scale;
        for (int c = 0; c < count;) {
            const int first_cell = cells[c] / kCacheTile * kCacheTile;
            // Usually the tile's cells come next, in order. Otherwise ours are picked out of it.
            int32_t disorder = count - c < kCacheTile;
            if (!disorder) UNROLLED for (int i = 0; i < kCacheTile; i++) disorder |= cells[c + i] ^ (first_cell + i);
            float tile[N][kCacheTile];
            score_tile<N>(queries, task.keys, first_cell, disorder ? tile[0] : task.scores + c, disorder ? kCacheTile : task.score_row_floats);
            if (!disorder) c += kCacheTile;
            else for (; c < count && cells[c] / kCacheTile * kCacheTile == first_cell; c++)
                for (int q = 0; q < N; q++) task.scores[q * task.score_row_floats + c] = tile[q][cells[c] - first_cell];
        }
    }

    // Turns scores into weights, and returns what they must be divided by.
    static float softmax(float *scores, int count, float softcap, float sink) {
        if (softcap != 0)
            for (int i = 0; i < count; i++) scores[i] = softcap * tanhf(scores[i] / softcap);
        V::store(scores + count, V::splat(-INFINITY));
        Floats largest = V::splat(sink);
        for (int i = 0; i < count; i += kLanes) largest = V::max(largest, V::load(scores + i));
        const float top = V::max_of(largest);
        Floats total = V::splat(0);
        for (int i = 0; i < count; i += kLanes) {
            const Floats weights = exponential<V>(V::add(V::load(scores + i), V::splat(-top)));
            V::store(scores + i, weights);
            total = V::add(total, weights);
        }
        return V::sum_of(total) + expf(sink - top);
    }

    // Sums `Planes` planes of the values, from `first_plane` on, for every query.
    template <int N, int Planes>
    static void add_values(const AttentionTask &task, const int32_t *cells, int count, int first_plane, const float *totals) {
        const size_t row_floats = task.score_row_floats;
        const CacheHead head = task.values;
        const float *weights = task.scores;
        Floats sums[N][Planes * kVectors];
        UNROLLED for (int q = 0; q < N; q++) UNROLLED for (int v = 0; v < Planes * kVectors; v++) sums[q][v] = V::splat(0);
        for (int c = 0; c < count; c++) {
            UNROLLED for (int p = 0; p < Planes; p++) {
                V::prefetch(reinterpret_cast<uintptr_t>(Cache::value_row(head, first_plane + p, cells[c])) + kPrefetchBytes * 2);
                Floats values[kVectors];
                UNROLLED for (int v = 0; v < kVectors; v++) values[v] = Cache::load_values(head, first_plane + p, cells[c], v * kLanes);
                UNROLLED for (int q = 0; q < N; q++)
                    UNROLLED for (int v = 0; v < kVectors; v++)
                        sums[q][p * kVectors + v] = V::mul_add(values[v], V::splat(weights[q * row_floats + c]), sums[q][p * kVectors + v]);
            }
        }
        UNROLLED for (int q = 0; q < N; q++)
            UNROLLED for (int v = 0; v < Planes * kVectors; v++)
                V::store(task.queries[q].output + first_plane * kCacheTile + v * kLanes, V::mul(sums[q][v], V::splat(1 / totals[q])));
    }

    template <int N> static void attend(const AttentionTask &task) {
        int origin = task.queries[0].window.begin;
        for (int q = 1; q < N; q++) origin = task.queries[q].window.begin < origin ? task.queries[q].window.begin : origin;
        const int count = task.queries[N - 1].window.last + 1 - origin;
        const int32_t *cells = task.cells + origin;
        score<N>(task, cells, count);

        float totals[N];
        for (int q = 0; q < N; q++) {
            const Window window = task.queries[q].window;
            const int begin = window.begin - origin, end = window.end - origin, last = window.last - origin;
            float *row = task.scores + q * task.score_row_floats;
            row[end - 1] = row[last];
            totals[q] = softmax(row + begin, end - begin, task.softcap, task.queries[q].sink);
            // A weight of zero leaves a sum as it was, so the queries can share one pass over the values.
            const float last_weight = row[end - 1];
            for (int c = 0; c < begin; c++) row[c] = 0;
            for (int c = end - 1; c < count; c++) row[c] = 0;
            row[last] = last_weight;
        }

        constexpr int most_planes = 4 * N <= V::kTileTokens ? 4 : 2 * N <= V::kTileTokens ? 2 : 1;
        const int planes = task.values.size / kCacheTile;
        int plane = 0;
        for (; plane + most_planes <= planes; plane += most_planes) add_values<N, most_planes>(task, cells, count, plane, totals);
        for (; plane < planes; plane++) add_values<N, 1>(task, cells, count, plane, totals);
    }

    template <int... N> static constexpr AttentionKernels kernels(std::integer_sequence<int, N...>) {
        return {Cache::store_key, Cache::store_value, {attend<N + 1>...}};
    }
};

}  // namespace
}  // namespace localspec
