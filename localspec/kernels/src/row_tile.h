// The arithmetic of rows.cpp, for any instruction set `V`. A result may lie where a source does.
#pragma once

#include <math.h>

#include "exponential.h"
#include "isa.h"

namespace localspec {
namespace {

template <class V> struct Rows {
    using Floats = typename V::Floats;

    static void add(const float *a, const float *b, float *out, int64_t count) {
        for (int64_t i = 0; i < count; i += V::kLanes)
            V::store(out + i, V::add(V::load(a + i), V::load(b + i)));
    }

    static void multiply(const float *a, const float *b, float *out, int64_t count) {
        for (int64_t i = 0; i < count; i += V::kLanes)
            V::store(out + i, V::mul(V::load(a + i), V::load(b + i)));
    }

    static void scale(const float *values, float factor, float *out, int64_t count) {
        for (int64_t i = 0; i < count; i += V::kLanes)
            V::store(out + i, V::mul(V::load(values + i), V::splat(factor)));
    }

    static void normalize(const float *values, float epsilon, float *out, int64_t count) {
        constexpr int vectors = kWidestVector / V::kLanes;
        Floats squares[vectors];
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            squares[v] = V::splat(0);
        for (int64_t i = 0; i < count; i += kWidestVector)
            UNROLLED_FOR (int v = 0; v < vectors; v++) {
                const Floats x = V::load(values + i + v * V::kLanes);
                squares[v] = V::mul_add(x, x, squares[v]);
            }
        UNROLLED_FOR (int v = 1; v < vectors; v++)
            squares[0] = V::add(squares[0], squares[v]);
        const Floats scale = V::splat(1 / sqrtf(V::sum_of(squares[0]) / static_cast<float>(count) + epsilon));
        for (int64_t i = 0; i < count; i += V::kLanes)
            V::store(out + i, V::mul(V::load(values + i), scale));
    }

    static void gate(const float *gates, const float *values, Activation activation, float *out, int64_t count) {
        const Floats linear = V::splat(activation.linear);
        const Floats cubic = V::splat(activation.cubic);
        for (int64_t i = 0; i < count; i += V::kLanes) {
            const Floats x = V::load(gates + i);
            const Floats odds = V::max(V::mul(x, V::mul_add(V::mul(x, cubic), x, linear)), V::splat(-kMaxExponent));
            const Floats divisor = V::add(V::splat(1), exponential<V>(V::mul(odds, V::splat(-1))));
            V::store(out + i, V::mul(V::divide(x, divisor), V::load(values + i)));
        }
    }
};

}  // namespace
}  // namespace localspec
