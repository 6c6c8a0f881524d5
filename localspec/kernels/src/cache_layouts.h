// How one head's keys and values lie in memory. Either way a vector runs along what attention does not sum over:
// across cells for keys, and across elements for values. Both layouts take the room that ggml's own would.
#pragma once

#include "isa.h"
#include "inline.h"

namespace localspec {
namespace {

// `count` pieces that lie `stride` apart in the cache, and together in `bytes`. Returns where they end there.
template <int kSize>
uint8_t *copy_pieces(uint8_t *cache, size_t stride, int count, uint8_t *bytes, Direction direction) {
    for (int i = 0; i < count; i++, cache += stride, bytes += kSize)
        direction == Direction::In ? std::memcpy(cache, bytes, kSize) : std::memcpy(bytes, cache, kSize);
    return bytes;
}

//   keys     [tile of 16 cells][element][cell of the tile]
//   values   [plane of 16 elements][cell][element of the plane]
template <class V> struct HalfCache {
    using Floats = typename V::Floats;
    static constexpr int kBytes = 2;

    static LOCALSPEC_INLINE uint8_t *key_tile(const CacheHead &head, int cell) {
        return head.data + size_t{kBytes} * (cell / kCacheTile * kCacheTile) * head.size;
    }
    static LOCALSPEC_INLINE const uint8_t *key_row(const uint8_t *tile, int element) {
        return tile + kBytes * element * kCacheTile;
    }
    static LOCALSPEC_INLINE Floats load_keys(const CacheHead &, const uint8_t *tile, int element, int first_cell) {
        return V::load_f16(key_row(tile, element) + kBytes * first_cell);
    }
    static LOCALSPEC_INLINE uint8_t *value_row(const CacheHead &head, int plane, int cell) {
        return head.data + kBytes * (plane * head.cells + cell) * kCacheTile;
    }
    static LOCALSPEC_INLINE Floats load_values(const CacheHead &head, int plane, int cell, int first_element) {
        return V::load_f16(value_row(head, plane, cell) + kBytes * first_element);
    }

    static void store_key(const float *key, const CacheHead &head, int cell) {
        uint8_t *out = key_tile(head, cell) + kBytes * (cell % kCacheTile);
        for (int i = 0; i < head.size; i += V::kLanes) {
            uint16_t halves[V::kLanes];
            V::store_f16(halves, V::load(key + i));
            UNROLLED_FOR (int j = 0; j < V::kLanes; j++)
                write(out + kBytes * (i + j) * kCacheTile, halves[j]);
        }
    }

    static void store_value(const float *value, const CacheHead &head, int cell) {
        for (int i = 0; i < head.size; i += V::kLanes)
            V::store_f16(value_row(head, i / kCacheTile, cell) + kBytes * (i % kCacheTile), V::load(value + i));
    }

    static void copy_key(const CacheHead &head, int cell, uint8_t *bytes, Direction direction) {
        copy_pieces<kBytes>(key_tile(head, cell) + kBytes * (cell % kCacheTile), kBytes * kCacheTile, head.size, bytes,
                            direction);
    }

    static void copy_value(const CacheHead &head, int cell, uint8_t *bytes, Direction direction) {
        constexpr int kRowBytes = kBytes * kCacheTile;
        copy_pieces<kRowBytes>(value_row(head, 0, cell), kRowBytes * head.cells, head.size / kCacheTile, bytes,
                               direction);
    }
};

// Q8_0: the same order in bytes, with an F16 scale for each block of 32 elements.
//   keys     each tile ends in [block][cell of the tile]
//   values   the planes are followed by [block][cell]
template <class V> struct ByteCache {
    using Floats = typename V::Floats;

    static LOCALSPEC_INLINE uint8_t *key_tile(const CacheHead &head, int cell) {
        return head.data +
               static_cast<size_t>(cell / kCacheTile * kCacheTile) * (head.size + 2 * head.size / kBlockColumns);
    }
    static LOCALSPEC_INLINE const uint8_t *key_row(const uint8_t *tile, int element) {
        return tile + element * kCacheTile;
    }
    static LOCALSPEC_INLINE int key_scale_at(const CacheHead &head, int element, int cell) {
        return head.size * kCacheTile + 2 * (element / kBlockColumns * kCacheTile + cell);
    }
    static LOCALSPEC_INLINE Floats load_keys(const CacheHead &head, const uint8_t *tile, int element, int first_cell) {
        return V::mul(V::to_floats(V::load_int8(key_row(tile, element) + first_cell)),
                      V::load_f16(tile + key_scale_at(head, element, first_cell)));
    }
    static LOCALSPEC_INLINE uint8_t *value_row(const CacheHead &head, int plane, int cell) {
        return head.data + (plane * head.cells + cell) * kCacheTile;
    }
    static LOCALSPEC_INLINE uint8_t *value_scale(const CacheHead &head, int plane, int cell) {
        return head.data + head.size * head.cells + 2 * (plane / (kBlockColumns / kCacheTile) * head.cells + cell);
    }
    static LOCALSPEC_INLINE Floats load_values(const CacheHead &head, int plane, int cell, int first_element) {
        return V::mul(V::to_floats(V::load_int8(value_row(head, plane, cell) + first_element)),
                      V::splat_f16(value_scale(head, plane, cell)));
    }

    static void store_key(const float *key, const CacheHead &head, int cell) {
        uint8_t *tile = key_tile(head, cell);
        uint8_t codes[kBlockColumns];
        for (int i = 0; i < head.size; i += kBlockColumns) {
            write(tile + key_scale_at(head, i, cell % kCacheTile), quantize_block(key + i, codes));
            for (int j = 0; j < kBlockColumns; j++)
                tile[(i + j) * kCacheTile + cell % kCacheTile] = codes[j];
        }
    }

    static void store_value(const float *value, const CacheHead &head, int cell) {
        uint8_t codes[kBlockColumns];
        for (int i = 0; i < head.size; i += kBlockColumns) {
            write(value_scale(head, i / kCacheTile, cell), quantize_block(value + i, codes));
            for (int j = 0; j < kBlockColumns; j += kCacheTile)
                std::memcpy(value_row(head, (i + j) / kCacheTile, cell), codes + j, kCacheTile);
        }
    }

    static void copy_key(const CacheHead &head, int cell, uint8_t *bytes, Direction direction) {
        uint8_t *tile = key_tile(head, cell);
        bytes = copy_pieces<1>(tile + cell % kCacheTile, kCacheTile, head.size, bytes, direction);
        copy_pieces<2>(tile + key_scale_at(head, 0, cell % kCacheTile), 2 * kCacheTile, head.size / kBlockColumns,
                       bytes, direction);
    }

    static void copy_value(const CacheHead &head, int cell, uint8_t *bytes, Direction direction) {
        bytes = copy_pieces<kCacheTile>(value_row(head, 0, cell), kCacheTile * head.cells, head.size / kCacheTile,
                                        bytes, direction);
        copy_pieces<2>(value_scale(head, 0, cell), 2 * head.cells, head.size / kBlockColumns, bytes, direction);
    }

    // Returns the block's scale, in F16.
    static uint16_t quantize_block(const float *values, uint8_t *codes) {
        const float top = largest_magnitude<V>(values, kBlockColumns);
        V::round_block(values, V::splat(top > 1e-30f ? 127 / top : 0), codes);
        uint16_t halves[V::kLanes];
        V::store_f16(halves, V::splat(top / 127));
        return halves[0];
    }
};

}  // namespace
}  // namespace localspec
