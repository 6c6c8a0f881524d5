// AVX-512 and AVX-VNNI on a CPU with AVX2 alone: SIMDe's portable versions, and those that SIMDe 0.7 lacks.
#pragma once

#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The same bytes in 256-bit or 128-bit halves.
template <class Half> struct Halves {
    Half low, high;
};
template <class To, class From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}
template <class To, class Half, class From, class Convert> To by_halves(From from, Convert convert) {
    const auto halves = same_bits<Halves<Half>>(from);
    return same_bits<To>(Halves<decltype(convert(halves.low))>{convert(halves.low), convert(halves.high)});
}
template <class Combine> float reduced(__m512 x, Combine combine) {
    float result = x[0];
    for (int lane = 1; lane < 16; lane++)
        result = combine(result, x[lane]);
    return result;
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#undef _mm512_madd_epi16
#undef _mm256_dpbusd_avx_epi32
#define BY_HALVES(To, Half, x, call) by_halves<To, Half>(x, [](Half half) { return call; })
#define _mm512_cvtph_ps(x) BY_HALVES(__m512, __m128i, x, _mm256_cvtph_ps(half))
#define _mm512_cvtps_ph(x, rounding) BY_HALVES(__m256i, __m256, x, _mm256_cvtps_ph(half, rounding))
#define _mm512_cvtps_epi32(x) BY_HALVES(__m512i, __m256, x, _mm256_cvtps_epi32(half))
#define _mm512_cvtepi32_ps(x) BY_HALVES(__m512, __m256i, x, _mm256_cvtepi32_ps(half))
#define _mm512_cvtepu8_epi16(x) BY_HALVES(__m512i, __m128i, x, _mm256_cvtepu8_epi16(half))
#define _mm512_cvtepu16_epi32(x) BY_HALVES(__m512i, __m128i, x, _mm256_cvtepu16_epi32(half))
#define _mm512_cvtepi8_epi32(x) BY_HALVES(__m512i, long long, x, _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)))
#define _mm512_reduce_add_ps(x) reduced(x, [](float a, float b) { return a + b; })
#define _mm512_reduce_max_ps(x) reduced(x, [](float a, float b) { return a > b ? a : b; })
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
