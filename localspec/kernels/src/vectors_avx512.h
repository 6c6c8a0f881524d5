// 512-bit vector operations, with VNNI.
#pragma once

#include "vectors_x86.h"
#include "wide_dot.h"

namespace localspec {
namespace {

struct Avx512 : X86 {
    using Floats = __m512;
    using Ints = __m512i;
    static constexpr int kLanes = 16;
    static constexpr int kRegisters = 32;
    static constexpr int kStripeVectors = 2;  // some CPUs can broadcast an input only once for two products
    static constexpr int kTileTokens = 12;
    static constexpr int kProductTokens = 8;
    static constexpr int kWeightPrefetchBytes = 2048;
    template <int> using Dot = WideDot<Avx512>;

    static LOCALSPEC_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
    static LOCALSPEC_INLINE Floats load(const float *p) { return _mm512_loadu_ps(p); }
    static LOCALSPEC_INLINE Floats load_f16(const void *p) { return _mm512_cvtph_ps(load256(p)); }
    static LOCALSPEC_INLINE Floats splat_f16(const void *p) {
        return _mm512_cvtph_ps(_mm256_set1_epi16(read<int16_t>(p)));
    }
    static LOCALSPEC_INLINE Floats load_bf16(const void *p) {
        return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load256(p)), 16));
    }
    static LOCALSPEC_INLINE void store(float *p, Floats x) { _mm512_storeu_ps(p, x); }
    static LOCALSPEC_INLINE void store_f16(void *p, Floats x) {
        _mm256_storeu_si256(static_cast<__m256i *>(p), _mm512_cvtps_ph(x, 0));
    }
    static LOCALSPEC_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
    static LOCALSPEC_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
    static LOCALSPEC_INLINE Floats divide(Floats a, Floats b) { return _mm512_div_ps(a, b); }
    static LOCALSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
    static LOCALSPEC_INLINE Floats mul_sub_from(Floats a, Floats b, Floats c) { return _mm512_fnmadd_ps(a, b, c); }
    static LOCALSPEC_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
    static LOCALSPEC_INLINE Floats abs(Floats x) { return _mm512_abs_ps(x); }
    static LOCALSPEC_INLINE Ints round(Floats x) { return _mm512_cvtps_epi32(x); }
    static LOCALSPEC_INLINE Floats to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
    static LOCALSPEC_INLINE Floats power_of_two(Ints n) {
        return _mm512_castsi512_ps(_mm512_slli_epi32(add_ints(n, _mm512_set1_epi32(127)), 23));
    }
    static LOCALSPEC_INLINE float max_of(Floats x) { return _mm512_reduce_max_ps(x); }
    static LOCALSPEC_INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
    static LOCALSPEC_INLINE void round_block(const float *values, Floats factor, uint8_t *out) {
        UNROLLED_FOR (int i = 0; i < kBlockColumns; i += kLanes)
            _mm_storeu_si128(reinterpret_cast<__m128i *>(out + i),
                             _mm512_cvtsepi32_epi8(round(mul(load(values + i), factor))));
    }

    static LOCALSPEC_INLINE Ints zero_ints() { return _mm512_setzero_si512(); }
    static LOCALSPEC_INLINE Ints splat_word(const void *p) { return _mm512_set1_epi32(read<int32_t>(p)); }
    static LOCALSPEC_INLINE Ints load_bytes(const void *p) { return _mm512_loadu_si512(p); }
    static LOCALSPEC_INLINE Ints load_int8(const void *p) { return _mm512_cvtepi8_epi32(load128(p)); }
    static LOCALSPEC_INLINE Ints load_pairs(const void *p) { return _mm512_cvtepu8_epi16(load256(p)); }
#if defined(__GNUC__) && !defined(LOCALSPEC_EMULATE)
    // With the intrinsics, GCC copies each sum to another register and back.
    static LOCALSPEC_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints input) {
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(input));
        return sum;
    }
    static LOCALSPEC_INLINE Ints add_pairs(Ints sum, Ints pairs, Ints input) {
        asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(pairs), "v"(input));
        return sum;
    }
#else
    static LOCALSPEC_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints input) {
        return _mm512_dpbusd_epi32(sum, codes, input);
    }
    static LOCALSPEC_INLINE Ints add_pairs(Ints sum, Ints pairs, Ints input) {
        return add_ints(sum, _mm512_madd_epi16(pairs, input));
    }
#endif
    static LOCALSPEC_INLINE Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }
    static LOCALSPEC_INLINE Ints mul_ints(Ints a, Ints b) { return _mm512_mullo_epi32(a, b); }
    template <int Right> static LOCALSPEC_INLINE Ints shift(Ints x) { return _mm512_srli_epi32(x, Right); }
    static LOCALSPEC_INLINE Ints differ(Ints a, Ints b) { return _mm512_xor_si512(a, b); }
    static LOCALSPEC_INLINE Ints either(Ints a, Ints b) { return _mm512_or_si512(a, b); }
    template <int Shift, int Mask> static LOCALSPEC_INLINE Ints field(Ints x) {
        if constexpr (Shift > 0)
            x = _mm512_srli_epi16(x, Shift);
        if constexpr (Shift < 0)
            x = _mm512_slli_epi16(x, -Shift);
        return _mm512_and_si512(x, _mm512_set1_epi8(Mask));
    }
    static LOCALSPEC_INLINE Ints look_up(const uint8_t *table, Ints indexes) {
        return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load128(table)), indexes);
    }
};

}  // namespace
}  // namespace localspec
