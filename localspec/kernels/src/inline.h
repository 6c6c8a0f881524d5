// What the compiler must inline or unroll, so that arrays of vectors stay in registers.
#pragma once

#include <cstring>
#include <utility>

#if defined(__GNUC__)
#define LOCALSPEC_INLINE inline __attribute__((always_inline))
#define LOCALSPEC_LAMBDA __attribute__((always_inline))
#else
#define LOCALSPEC_INLINE __forceinline
#define LOCALSPEC_LAMBDA
#endif

namespace localspec {
namespace {

template <class T> LOCALSPEC_INLINE T read(const void *bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

template <class T> LOCALSPEC_INLINE void write(void *bytes, T value) { std::memcpy(bytes, &value, sizeof value); }

// Hints that change no result.
#if defined(__GNUC__)
template <class T> LOCALSPEC_INLINE void keep_in_memory(T &value) { asm volatile("" : "+m"(value)); }
// What was read through the pointer is read again, which is quicker than a spill.
template <class T> LOCALSPEC_INLINE void load_afresh(const T *&pointer) { asm volatile("" : "+r"(pointer)); }
#else
template <class T> void keep_in_memory(T &) {}
template <class T> void load_afresh(const T *&) {}
#endif

template <class V> LOCALSPEC_INLINE float largest_magnitude(const float *values, int count) {
    auto largest = V::splat(0);
    for (int i = 0; i < count; i += V::kLanes)
        largest = V::max(largest, V::abs(V::load(values + i)));
    return V::max_of(largest);
}

template <class Body, int... I> LOCALSPEC_INLINE void unroll_over(Body &&body, std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>()), ...);
}

// Calls `body` with 0 to Count - 1, each as a compile-time constant.
template <int Count, class Body> LOCALSPEC_INLINE void unroll(Body &&body) {
    unroll_over(body, std::make_integer_sequence<int, Count>());
}

}  // namespace
}  // namespace localspec

// For loops whose index need not be a constant; far cheaper to compile than `unroll`.
#if defined(__clang__)
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("nounroll") for
#elif defined(__GNUC__)
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for
#else
#define UNROLLED_FOR for
#define ROLLED_FOR for
#endif
