// What the x86 instruction sets share.
#pragma once

#include <immintrin.h>

#include "tiling.h"

namespace localspec {
namespace {

// Pins a sum to a register here. Left alone, compilers reorder a run's additions and spill every product.
template <class Vector> LOCALSPEC_INLINE Vector pinned(Vector sum) {
#if defined(__GNUC__) && !defined(LOCALSPEC_EMULATE)
    asm volatile("" : "+v"(sum));
#endif
    return sum;
}

struct X86 {
    static LOCALSPEC_INLINE __m128i load128(const void *p) { return _mm_loadu_si128(static_cast<const __m128i *>(p)); }
    static LOCALSPEC_INLINE __m256i load256(const void *p) {
        return _mm256_loadu_si256(static_cast<const __m256i *>(p));
    }
    static LOCALSPEC_INLINE void prefetch(uintptr_t address) {
        _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T0);
    }
    // Only into L2, which can wait for more lines at once. On Zen 4, filling L1 instead slows a token by a fifth or
    // more.
    static LOCALSPEC_INLINE void prefetch_weights(uintptr_t address) {
        _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T1);
    }

    // `factor` times the sum of each step's first two bytes, and of its last two, as the halves of a word.
    template <int Count> static LOCALSPEC_INLINE int32_t sum_halves(const uint8_t *bytes, int factor) {
        const __m128i ones = _mm_set1_epi8(1);
        __m128i sums = _mm_maddubs_epi16(ones, load128(bytes));
        if constexpr (Count == 32)
            sums = _mm_add_epi16(sums, _mm_maddubs_epi16(ones, load128(bytes + 16)));
        sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
        sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
        return _mm_cvtsi128_si32(_mm_mullo_epi16(sums, _mm_set1_epi16(static_cast<int16_t>(factor))));
    }
    template <int Count> static LOCALSPEC_INLINE int32_t sum_bytes(const uint8_t *bytes) {
        const int32_t halves = sum_halves<Count>(bytes, 1);
        return static_cast<int16_t>(halves) + (halves >> 16);
    }
};

}  // namespace
}  // namespace localspec
