// Builds every kernel from one instruction set's vector operations (see vectors_avx2.h for the list).
//
// All of it has internal linkage: each isa_*.cpp is compiled for its own CPU, and the linker must never swap one
// file's copy of a function for another's. For the same reason these headers call nothing in the C++ library.
#pragma once

#include "attention_tile.h"
#include "delta_tile.h"
#include "float_tile.h"
#include "quantized_tile.h"
#include "row_tile.h"

namespace localspec {
namespace {

template <class V, Format F> constexpr auto kMultiplyFloats = Unquantized<V, FloatStep<V, F>>::multiply;

template <class V> void prefetch_lines(uintptr_t weights, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 64)
        V::prefetch_weights(weights + at);
}

template <class V, int... F> constexpr Isa make_isa(std::integer_sequence<int, F...>) {
    static_assert(V::kTileTokens <= kMaxTileTokens && V::kLanes * V::kStripeVectors <= kMaxStripeRows);
    constexpr auto widths = std::make_integer_sequence<int, V::kTileTokens>();
    return {
        V::kLanes * V::kStripeVectors,
        V::kProductTokens,
        V::kTileTokens,
        {Quantized<V, static_cast<Format>(F)>::kernels(std::make_integer_sequence<int, V::kProductTokens>())...},
        {kMultiplyFloats<V, Format::F32>, kMultiplyFloats<V, Format::F16>, kMultiplyFloats<V, Format::BF16>},
        Attention<V, HalfCache<V>>::kernels(widths),
        Attention<V, ByteCache<V>>::kernels(widths),
        {Rows<V>::add, Rows<V>::multiply, Rows<V>::scale, Rows<V>::normalize, Rows<V>::gate},
        prefetch_lines<V>,
        {Recurrent<V>::delta_rule, Recurrent<V>::replay, Recurrent<V>::convolve},
    };
}

template <class V> constexpr Isa make_isa() {
    return make_isa<V>(std::make_integer_sequence<int, kQuantizedFormats>());
}

}  // namespace
}  // namespace localspec
