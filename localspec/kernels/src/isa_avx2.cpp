// AVX2 has no 32-bit byte dot product, so runs are summed in 16 bits for as long as they fit.
#include "vectors_avx2.h"
#include "wide_dot.h"

namespace localspec {
namespace {

// A sum may wrap on the way; with the offset it ends within 16 bits, at most Magnitude * 127 * 2 a step.
template <int Magnitude> struct NarrowDot {
    using Weights = __m256i;
    static constexpr int kMaxSteps = Magnitude <= 16 ? 8 : 4;
    static constexpr bool kNeedsOffset = true;
    static_assert(Magnitude * 127 * 2 * kMaxSteps <= INT16_MAX);

    template <int Count> static LOCALSPEC_INLINE int32_t offset(const uint8_t *inputs, int zero) {
        return X86::sum_halves<Count>(inputs, -zero);
    }
    static LOCALSPEC_INLINE Weights prepare(__m256i codes) { return codes; }
    static LOCALSPEC_INLINE __m256i first(Weights weights, __m256i input) {
        return pinned(_mm256_maddubs_epi16(weights, input));
    }
    static LOCALSPEC_INLINE __m256i add(__m256i sum, Weights weights, __m256i input) {
        return pinned(_mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, input)));
    }
    // Each byte in both halves of its lane.
    template <bool AreSigned> static LOCALSPEC_INLINE __m256i load_scales(const uint8_t *scales) {
        const __m256i bytes = _mm256_set1_epi64x(read<int64_t>(scales));
        const __m256i to_high = _mm256_setr_epi8(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5,
                                                 6, 6, 6, 6, 7, 7, 7, 7);
        const __m256i to_low = _mm256_setr_epi8(0, -1, 0, -1, 1, -1, 1, -1, 2, -1, 2, -1, 3, -1, 3, -1, 4, -1, 4, -1, 5,
                                                -1, 5, -1, 6, -1, 6, -1, 7, -1, 7, -1);
        return AreSigned ? _mm256_srai_epi16(_mm256_shuffle_epi8(bytes, to_high), 8)
                         : _mm256_shuffle_epi8(bytes, to_low);
    }
    static LOCALSPEC_INLINE __m256i widen(__m256i sum, __m256i scales = _mm256_set1_epi16(1)) {
        return _mm256_madd_epi16(sum, scales);
    }
};

// Full bytes would saturate 16 bits, so the weights' signs move onto the inputs and each step is widened.
template <> struct NarrowDot<128> : WideDot<Vectors256> {
    struct Weights {
        __m256i magnitudes, signs;
    };
    static constexpr bool kNeedsOffset = false;

    static LOCALSPEC_INLINE Weights prepare(__m256i codes) {
        const __m256i values = _mm256_xor_si256(codes, _mm256_set1_epi8(-128));
        return {_mm256_abs_epi8(values), values};
    }
    static LOCALSPEC_INLINE __m256i first(Weights weights, __m256i input) {
        return _mm256_madd_epi16(_mm256_maddubs_epi16(weights.magnitudes, _mm256_sign_epi8(input, weights.signs)),
                                 _mm256_set1_epi16(1));
    }
    static LOCALSPEC_INLINE __m256i add(__m256i sum, Weights weights, __m256i input) {
        return pinned(_mm256_add_epi32(sum, first(weights, input)));
    }
};

struct Avx2 : Vectors256 {
    static constexpr int kStripeVectors = 2;
    static constexpr int kTileTokens = 6;
    static constexpr int kProductTokens = 6;
    template <int Magnitude> using Dot = NarrowDot<Magnitude>;
};

}  // namespace

const Isa kAvx2 = make_isa<Avx2>();

}  // namespace localspec
