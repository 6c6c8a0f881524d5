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
    static constexpr int kLanes = V::kLanes;
    static constexpr int kVectors = kCacheTile / kLanes;

    // How many tiles of cells, or planes of values, N queries can take at once with their sums in registers.
    template <int N> static constexpr int kAtOnce = V::kRegisters * 3 / 4 / (N * kVectors);

    // `queries` has the N queries' first elements, then their second, and so on.
    template <int N, int Tiles>
    static LOCALSPEC_INLINE void score_tiles(const float *queries, const CacheHead keys, int cell, float *out,
                                             size_t row_floats) {
        const uint8_t *tiles[Tiles];
        Floats dots[N][Tiles * kVectors];
        UNROLLED_FOR (int t = 0; t < Tiles; t++)
            tiles[t] = Cache::key_tile(keys, cell + t * kCacheTile);
        UNROLLED_FOR (int q = 0; q < N; q++)
            UNROLLED_FOR (int v = 0; v < Tiles * kVectors; v++)
                dots[q][v] = V::splat(0);
        for (int i = 0; i < keys.size; i += 2, queries += 2 * N) {
            UNROLLED_FOR (int t = 0; t < Tiles; t++)
                V::prefetch(reinterpret_cast<uintptr_t>(Cache::key_row(tiles[t], i)) + kPrefetchBytes * 4 * Tiles);
            UNROLLED_FOR (int j = 0; j < 2; j++) {
                Floats cells[Tiles * kVectors];
                UNROLLED_FOR (int v = 0; v < Tiles * kVectors; v++)
                    cells[v] = Cache::load_keys(keys, tiles[v / kVectors], i + j, v % kVectors * kLanes);
                UNROLLED_FOR (int q = 0; q < N; q++)
                    UNROLLED_FOR (int v = 0; v < Tiles * kVectors; v++)
                        dots[q][v] = V::mul_add(cells[v], V::splat(queries[j * N + q]), dots[q][v]);
            }
        }
        UNROLLED_FOR (int q = 0; q < N; q++)
            UNROLLED_FOR (int v = 0; v < Tiles * kVectors; v++)
                V::store(out + q * row_floats + v * kLanes, dots[q][v]);
    }

    // Whether the cells start with those of so many whole tiles, in order.
    template <int Tiles> static LOCALSPEC_INLINE bool fill_tiles(const int32_t *cells, int count) {
        if (count < Tiles * kCacheTile)
            return false;
        int32_t disorder = cells[0] % kCacheTile;
        for (int i = 0; i < Tiles * kCacheTile; i++)
            disorder |= cells[i] ^ (cells[0] + i);
        return !disorder;
    }

    template <int N> static void score(const AttentionTask &task, float *scores, const int32_t *cells, int count) {
        constexpr int tiles = kAtOnce<N> >= 2 ? 2 : 1;
        const int size = task.keys.size;
        float queries[kMaxHead * N];
        for (int i = 0; i < size; i++)
            UNROLLED_FOR (int q = 0; q < N; q++)
                queries[i * N + q] = task.queries[q].values[i] * task.scale;
        for (int c = 0; c < count;) {
            if (fill_tiles<tiles>(cells + c, count - c)) {
                score_tiles<N, tiles>(queries, task.keys, cells[c], scores + c, task.score_row_floats);
                c += tiles * kCacheTile;
                continue;
            }
            // Ours are picked out of the tile.
            const int first_cell = cells[c] / kCacheTile * kCacheTile;
            float tile[N][kCacheTile];
            score_tiles<N, 1>(queries, task.keys, first_cell, tile[0], kCacheTile);
            for (; c < count && cells[c] / kCacheTile * kCacheTile == first_cell; c++)
                for (int q = 0; q < N; q++)
                    scores[q * task.score_row_floats + c] = tile[q][cells[c] - first_cell];
        }
    }

    // Turns scores into weights, and returns what they must be divided by.
    static float softmax(float *scores, int count, float softcap, float sink) {
        if (softcap != 0)
            for (int i = 0; i < count; i++)
                scores[i] = softcap * tanhf(scores[i] / softcap);
        V::store(scores + count, V::splat(-INFINITY));
        Floats largest = V::splat(sink);
        for (int i = 0; i < count; i += kLanes)
            largest = V::max(largest, V::load(scores + i));
        const float top = V::max_of(largest);
        Floats total = V::splat(0);
        for (int i = 0; i < count; i += kLanes) {
            const Floats weights = exponential<V>(V::add(V::load(scores + i), V::splat(-top)));
            V::store(scores + i, weights);
            total = V::add(total, weights);
        }
        return V::sum_of(total) + expf(sink - top);
    }

    // Adds `Planes` planes of some cells' values, from `first_plane` on, to every query's output.
    template <int N, int Planes>
    static void add_shared_values(const AttentionTask &task, const float *weights, const int32_t *cells, int count,
                                  int first_plane) {
        const size_t row_floats = task.score_row_floats;
        const CacheHead head = task.values;
        const int first = first_plane * kCacheTile;
        Floats sums[N][Planes * kVectors];
        UNROLLED_FOR (int q = 0; q < N; q++)
            UNROLLED_FOR (int v = 0; v < Planes * kVectors; v++)
                sums[q][v] = V::load(task.queries[q].output + first + v * kLanes);
        for (int done = 0; done < count; done += kLanes, cells += kLanes) {
            // Side by side, the queries' weights need one address register between them.
            alignas(64) float block[N][kLanes];
            UNROLLED_FOR (int q = 0; q < N; q++)
                V::store(block[q], V::load(weights + q * row_floats + done));
            const int in_block = smaller(kLanes, count - done);
            ROLLED_FOR (int c = 0; c < in_block; c++) {
                Floats values[Planes * kVectors];
                UNROLLED_FOR (int p = 0; p < Planes; p++) {
                    V::prefetch(reinterpret_cast<uintptr_t>(Cache::value_row(head, first_plane + p, cells[c])) +
                                kPrefetchBytes * 2);
                    UNROLLED_FOR (int v = 0; v < kVectors; v++)
                        values[p * kVectors + v] = Cache::load_values(head, first_plane + p, cells[c], v * kLanes);
                }
                UNROLLED_FOR (int q = 0; q < N; q++)
                    UNROLLED_FOR (int v = 0; v < Planes * kVectors; v++)
                        sums[q][v] = V::mul_add(values[v], V::splat(block[q][c]), sums[q][v]);
            }
        }
        UNROLLED_FOR (int q = 0; q < N; q++)
            UNROLLED_FOR (int v = 0; v < Planes * kVectors; v++)
                V::store(task.queries[q].output + first + v * kLanes, sums[q][v]);
    }

    // A cell that only some queries attend to is added for those alone: a weight of zero would let its NaN through.
    static void add_own_value(const CacheHead head, int cell, float weight, float *output) {
        for (int i = 0; i < head.size; i += kLanes)
            V::store(output + i, V::mul_add(Cache::load_values(head, i / kCacheTile, cell, i % kCacheTile),
                                            V::splat(weight), V::load(output + i)));
    }

    // Indexes into the run's list of cells.
    struct Span {
        int begin, end;
    };

    // Turns the query's scores into weights, and sums the values before the shared ones. `row` is by index too.
    static float begin_sum(const AttentionTask &task, const Query &query, float *row, Span shared) {
        const Window window = query.window;
        for (int i = 0; i < window.extra_count; i++)
            row[window.end + i] = row[task.extras[window.first_extra + i]];
        const float total =
            softmax(row + window.begin, window.end + window.extra_count - window.begin, task.softcap, query.sink);
        for (int i = 0; i < task.values.size; i += kLanes)
            V::store(query.output + i, V::splat(0));
        for (int c = window.begin; c < shared.begin && c < window.end; c++)
            add_own_value(task.values, task.cells[c], row[c], query.output);
        return total;
    }

    static void end_sum(const AttentionTask &task, const Query &query, const float *row, Span shared, float total) {
        const Window window = query.window;
        for (int c = shared.end; c < window.end; c++)
            add_own_value(task.values, task.cells[c], row[c], query.output);
        for (int i = 0; i < window.extra_count; i++)
            add_own_value(task.values, task.cells[task.extras[window.first_extra + i]], row[window.end + i],
                          query.output);
        for (int i = 0; i < task.values.size; i += kLanes)
            V::store(query.output + i, V::mul(V::load(query.output + i), V::splat(1 / total)));
    }

    template <int N> static void attend(const AttentionTask &task) {
        Span all = {INT32_MAX, 0};
        Span shared = {0, INT32_MAX};
        for (int q = 0; q < N; q++) {
            const Window window = task.queries[q].window;
            const int end =
                window.extra_count ? task.extras[window.first_extra + window.extra_count - 1] + 1 : window.end;
            all = {smaller(all.begin, window.begin), larger(all.end, end)};
            shared = {larger(shared.begin, window.begin), smaller(shared.end, window.end)};
        }
        shared.end = larger(shared.begin, shared.end);
        score<N>(task, task.scores + all.begin, task.cells + all.begin, all.end - all.begin);

        float totals[N];
        for (int q = 0; q < N; q++)
            totals[q] = begin_sum(task, task.queries[q], task.scores + q * task.score_row_floats, shared);
        constexpr int max_planes = kAtOnce<N> >= 4 ? 4 : kAtOnce<N> >= 2 ? 2 : 1;
        const int planes = task.values.size / kCacheTile;
        const int count = shared.end - shared.begin;
        const float *weights = task.scores + shared.begin;
        const int32_t *cells = task.cells + shared.begin;
        int plane = 0;
        for (; plane + max_planes <= planes; plane += max_planes)
            add_shared_values<N, max_planes>(task, weights, cells, count, plane);
        for (; plane < planes; plane++)
            add_shared_values<N, 1>(task, weights, cells, count, plane);
        for (int q = 0; q < N; q++)
            end_sum(task, task.queries[q], task.scores + q * task.score_row_floats, shared, totals[q]);
    }

    static int smaller(int a, int b) { return a < b ? a : b; }
    static int larger(int a, int b) { return a > b ? a : b; }

    template <int... N> static constexpr AttentionKernels kernels(std::integer_sequence<int, N...>) {
        return {Cache::store_key, Cache::store_value, Cache::copy_key, Cache::copy_value, {attend<N + 1>...}};
    }
};

}  // namespace
}  // namespace localspec
