// 256-bit vector operations, shared by AVX2 and AVX-VNNI. Every instruction set provides this list.
#pragma once

#include "vectors_x86.h"

namespace localspec {
namespace {

struct Vectors256 : X86 {
    using Floats = __m256;
    using Ints = __m256i;
    static constexpr int kLanes = 8;
    static constexpr int kRegisters = 16;
    static constexpr int kWeightPrefetchBytes = 1024;

    static LOCALSPEC_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
    static LOCALSPEC_INLINE Floats load(const float *p) { return _mm256_loadu_ps(p); }
    static LOCALSPEC_INLINE Floats load_f16(const void *p) { return _mm256_cvtph_ps(load128(p)); }
    static LOCALSPEC_INLINE Floats splat_f16(const void *p) {
        return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(p)));
    }
    static LOCALSPEC_INLINE Floats load_bf16(const void *p) {
        const __m256i to_upper_halves =
            _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e);
        return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(p)), to_upper_halves));
    }
    static LOCALSPEC_INLINE void store(float *p, Floats x) { _mm256_storeu_ps(p, x); }
    static LOCALSPEC_INLINE void store_f16(void *p, Floats x) {
        _mm_storeu_si128(static_cast<__m128i *>(p), _mm256_cvtps_ph(x, 0));
    }
    static LOCALSPEC_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
    static LOCALSPEC_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
    static LOCALSPEC_INLINE Floats divide(Floats a, Floats b) { return _mm256_div_ps(a, b); }
    static LOCALSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
    static LOCALSPEC_INLINE Floats mul_sub_from(Floats a, Floats b, Floats c) { return _mm256_fnmadd_ps(a, b, c); }
    static LOCALSPEC_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
    static LOCALSPEC_INLINE Floats abs(Floats x) { return _mm256_andnot_ps(splat(-0.f), x); }
    static LOCALSPEC_INLINE Ints round(Floats x) { return _mm256_cvtps_epi32(x); }
    static LOCALSPEC_INLINE Floats to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }
    static LOCALSPEC_INLINE Floats power_of_two(Ints n) {
        return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_add_epi32(n, _mm256_set1_epi32(127)), 23));
    }
    static LOCALSPEC_INLINE float max_of(Floats x) {
        __m128 m = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
        m = _mm_max_ps(m, _mm_movehl_ps(m, m));
        return _mm_cvtss_f32(_mm_max_ss(m, _mm_movehdup_ps(m)));
    }
    static LOCALSPEC_INLINE float sum_of(Floats x) {
        __m128 s = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
        s = _mm_add_ps(s, _mm_movehl_ps(s, s));
        return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
    }
    // 32 floats, times `factor`, as int8.
    static LOCALSPEC_INLINE void round_block(const float *values, Floats factor, uint8_t *out) {
        Ints parts[4];
        UNROLLED_FOR (int i = 0; i < 4; i++)
            parts[i] = round(mul(load(values + i * kLanes), factor));
        const Ints bytes =
            _mm256_packs_epi16(_mm256_packs_epi32(parts[0], parts[1]), _mm256_packs_epi32(parts[2], parts[3]));
        _mm256_storeu_si256(reinterpret_cast<Ints *>(out),
                            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }

    static LOCALSPEC_INLINE Ints zero_ints() { return _mm256_setzero_si256(); }
    static LOCALSPEC_INLINE Ints splat_word(const void *p) { return _mm256_set1_epi32(read<int32_t>(p)); }
    static LOCALSPEC_INLINE Ints load_bytes(const void *p) { return load256(p); }
    // One signed byte to a lane.
    static LOCALSPEC_INLINE Ints load_int8(const void *p) {
        return _mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i *>(p)));
    }
    // Two unsigned bytes to a lane, 16 bits each, for `add_pairs`.
    static LOCALSPEC_INLINE Ints load_pairs(const void *p) { return _mm256_cvtepu8_epi16(load128(p)); }
    static LOCALSPEC_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) { return add_ints(sum, _mm256_madd_epi16(a, b)); }
    static LOCALSPEC_INLINE Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }
    static LOCALSPEC_INLINE Ints mul_ints(Ints a, Ints b) { return _mm256_mullo_epi32(a, b); }
    template <int Right> static LOCALSPEC_INLINE Ints shift(Ints x) { return _mm256_srli_epi32(x, Right); }
    static LOCALSPEC_INLINE Ints differ(Ints a, Ints b) { return _mm256_xor_si256(a, b); }
    static LOCALSPEC_INLINE Ints either(Ints a, Ints b) { return _mm256_or_si256(a, b); }
    // Each byte shifted right (left if negative), then masked.
    template <int Shift, int Mask> static LOCALSPEC_INLINE Ints field(Ints x) {
        if constexpr (Shift > 0)
            x = _mm256_srli_epi16(x, Shift);
        if constexpr (Shift < 0)
            x = _mm256_slli_epi16(x, -Shift);
        return _mm256_and_si256(x, _mm256_set1_epi8(Mask));
    }
    static LOCALSPEC_INLINE Ints look_up(const uint8_t *table, Ints indexes) {
        return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(table)), indexes);
    }
};

}  // namespace
}  // namespace localspec
