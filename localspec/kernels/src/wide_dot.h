// A run of steps on a CPU that sums byte products straight into 32 bits (`V::dot_bytes`).
#pragma once

#include "inline.h"

namespace localspec {
namespace {

template <class V> struct WideDot {
    using Ints = typename V::Ints;
    using Weights = Ints;
    static constexpr int kMaxSteps = 8;
    // Whether a run starts from `offset`, which cancels the weights' zero.
    static constexpr bool kNeedsOffset = true;

    template <int Count> static LOCALSPEC_INLINE int32_t offset(const uint8_t *inputs, int zero) {
        return -zero * V::template sum_bytes<Count>(inputs);
    }
    static LOCALSPEC_INLINE Weights prepare(Ints codes) { return codes; }
    template <class Input> static LOCALSPEC_INLINE Ints first(Weights weights, Input input) {
        return V::dot_bytes(V::zero_ints(), weights, input);
    }
    template <class Input> static LOCALSPEC_INLINE Ints add(Ints sum, Weights weights, Input input) {
        return V::dot_bytes(sum, weights, input);
    }
    template <bool AreSigned> static LOCALSPEC_INLINE Ints load_scales(const uint8_t *scales) {
        return V::load_int8(scales);
    }
    static LOCALSPEC_INLINE Ints widen(Ints sum) { return sum; }
    static LOCALSPEC_INLINE Ints widen(Ints sum, Ints scales) { return V::mul_ints(sum, scales); }
};

}  // namespace
}  // namespace localspec
