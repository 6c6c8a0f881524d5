// NEON with the dot product extension.
#include <arm_neon.h>
#ifdef _MSC_VER
#include <intrin.h>
#endif

#include <type_traits>

#include "tiling.h"
#include "wide_dot.h"

namespace localspec {
namespace {

template <class V> struct SignedByteDot;

struct Neon {
    using Floats = float32x4_t;
    using Ints = int32x4_t;
    static constexpr int kLanes = 4;
    static constexpr int kRegisters = 32;
    static constexpr int kStripeVectors = 4;
    static constexpr int kWeightPrefetchBytes = kPrefetchBytes;
    static constexpr int kTileTokens = 6;
    static constexpr int kProductTokens = 6;
    // The instruction takes signed bytes, which smaller codes already are.
    template <int Magnitude> using Dot = std::conditional_t<Magnitude == 128, SignedByteDot<Neon>, WideDot<Neon>>;

    static LOCALSPEC_INLINE uint8x16_t bytes(Ints x) { return vreinterpretq_u8_s32(x); }
    static LOCALSPEC_INLINE Ints ints(uint8x16_t x) { return vreinterpretq_s32_u8(x); }
    static LOCALSPEC_INLINE uint8x8_t load64(const void *p) { return vld1_u8(static_cast<const uint8_t *>(p)); }
    static LOCALSPEC_INLINE int8x8_t load32(const void *p) { return vcreate_s8(read<uint32_t>(p)); }
    static LOCALSPEC_INLINE void prefetch(uintptr_t address) {
#ifdef __GNUC__
        __builtin_prefetch(reinterpret_cast<const void *>(address));
#else
        __prefetch(reinterpret_cast<const void *>(address));
#endif
    }
    static LOCALSPEC_INLINE void prefetch_weights(uintptr_t address) { prefetch(address); }

    static LOCALSPEC_INLINE Floats splat(float x) { return vdupq_n_f32(x); }
    static LOCALSPEC_INLINE Floats load(const float *p) { return vld1q_f32(p); }
    static LOCALSPEC_INLINE Floats load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u8(load64(p))); }
    static LOCALSPEC_INLINE Floats splat_f16(const void *p) {
        return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(read<uint16_t>(p))));
    }
    static LOCALSPEC_INLINE Floats load_bf16(const void *p) {
        return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(load64(p)), 16));
    }
    static LOCALSPEC_INLINE void store(float *p, Floats x) { vst1q_f32(p, x); }
    static LOCALSPEC_INLINE void store_f16(void *p, Floats x) {
        vst1_u8(static_cast<uint8_t *>(p), vreinterpret_u8_f16(vcvt_f16_f32(x)));
    }
    static LOCALSPEC_INLINE Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
    static LOCALSPEC_INLINE Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
    static LOCALSPEC_INLINE Ints add_ints(Ints a, Ints b) { return vaddq_s32(a, b); }
    static LOCALSPEC_INLINE Ints mul_ints(Ints a, Ints b) { return vmulq_s32(a, b); }
    static LOCALSPEC_INLINE Floats divide(Floats a, Floats b) { return vdivq_f32(a, b); }
    static LOCALSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
    static LOCALSPEC_INLINE Floats mul_sub_from(Floats a, Floats b, Floats c) { return vfmsq_f32(c, a, b); }
    static LOCALSPEC_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
    static LOCALSPEC_INLINE Floats abs(Floats x) { return vabsq_f32(x); }
    static LOCALSPEC_INLINE Ints round(Floats x) { return vcvtnq_s32_f32(x); }
    static LOCALSPEC_INLINE Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }
    static LOCALSPEC_INLINE Floats power_of_two(Ints n) {
        return vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(n, vdupq_n_s32(127)), 23));
    }
    static LOCALSPEC_INLINE float max_of(Floats x) { return vmaxvq_f32(x); }
    static LOCALSPEC_INLINE float sum_of(Floats x) { return vaddvq_f32(x); }
    static LOCALSPEC_INLINE void round_block(const float *values, Floats factor, uint8_t *out) {
        UNROLLED_FOR (int i = 0; i < kBlockColumns; i += 2 * kLanes) {
            const Ints low = round(mul(load(values + i), factor));
            const Ints high = round(mul(load(values + i + kLanes), factor));
            vst1_u8(out + i, vreinterpret_u8_s8(vqmovn_s16(vqmovn_high_s32(vqmovn_s32(low), high))));
        }
    }

    static LOCALSPEC_INLINE Ints zero_ints() { return vdupq_n_s32(0); }
    static LOCALSPEC_INLINE Ints splat_word(const void *p) { return vdupq_n_s32(read<int32_t>(p)); }
    static LOCALSPEC_INLINE Ints load_bytes(const void *p) { return ints(vld1q_u8(static_cast<const uint8_t *>(p))); }
    static LOCALSPEC_INLINE Ints load_int8(const void *p) { return vmovl_s16(vget_low_s16(vmovl_s8(load32(p)))); }
    static LOCALSPEC_INLINE Ints load_pairs(const void *p) { return vreinterpretq_s32_u16(vmovl_u8(load64(p))); }
    static LOCALSPEC_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
        const int16x8_t x = vreinterpretq_s16_s32(a);
        const int16x8_t y = vreinterpretq_s16_s32(b);
        return vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
    }
    static LOCALSPEC_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints input) {
        return vdotq_s32(sum, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(input));
    }
    template <int Right> static LOCALSPEC_INLINE Ints shift(Ints x) {
        return vreinterpretq_s32_u32(vshrq_n_u32(vreinterpretq_u32_s32(x), Right));
    }
    static LOCALSPEC_INLINE Ints differ(Ints a, Ints b) { return veorq_s32(a, b); }
    static LOCALSPEC_INLINE Ints either(Ints a, Ints b) { return vorrq_s32(a, b); }
    template <int Shift, int Mask> static LOCALSPEC_INLINE Ints field(Ints x) {
        uint8x16_t moved = bytes(x);
        if constexpr (Shift > 0)
            moved = vshrq_n_u8(moved, Shift > 0 ? Shift : 1);
        if constexpr (Shift < 0)
            moved = vshlq_n_u8(moved, Shift < 0 ? -Shift : 1);
        return ints(Shift > 0 && Mask == 0xff >> (Shift & 7) ? moved : vandq_u8(moved, vdupq_n_u8(Mask)));
    }
    static LOCALSPEC_INLINE Ints look_up(const uint8_t *table, Ints indexes) {
        return ints(vqtbl1q_u8(vld1q_u8(table), bytes(indexes)));
    }
    template <int Count> static LOCALSPEC_INLINE int32_t sum_bytes(const uint8_t *p) {
        const int32_t first = vaddlvq_s8(vreinterpretq_s8_u8(vld1q_u8(p)));
        return Count == 32 ? first + vaddlvq_s8(vreinterpretq_s8_u8(vld1q_u8(p + 16))) : first;
    }
};

template <class V> struct SignedByteDot : WideDot<V> {
    static constexpr bool kNeedsOffset = false;
    static LOCALSPEC_INLINE int32x4_t prepare(int32x4_t codes) {
        return V::ints(veorq_u8(V::bytes(codes), vdupq_n_u8(128)));
    }
};

}  // namespace

const Isa kNeon = make_isa<Neon>();

}  // namespace localspec
