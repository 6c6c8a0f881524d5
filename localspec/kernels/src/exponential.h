// e to the x, a vector at a time.
#pragma once

#include "inline.h"

namespace localspec {
namespace {

constexpr float kMaxExponent = 60;

// For x up to `kMaxExponent`. It stops as far below zero, short of denormals, which are slow.
template <class V> LOCALSPEC_INLINE typename V::Floats exponential(typename V::Floats x) {
    x = V::max(x, V::splat(-kMaxExponent));
    const auto powers = V::round(V::mul(x, V::splat(1.44269504f)));
    const auto rest = V::mul_sub_from(V::to_floats(powers), V::splat(0.69314718f), x);
    constexpr float kTaylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    auto sum = V::splat(1 / 720.f);
    UNROLLED_FOR (int i = 0; i < 6; i++)
        sum = V::mul_add(sum, rest, V::splat(kTaylor[i]));
    return V::mul(sum, V::power_of_two(powers));
}

}  // namespace
}  // namespace localspec
