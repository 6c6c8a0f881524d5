// AVX2 with AVX-VNNI's byte dot product.
#include "vectors_avx2.h"
#include "wide_dot.h"

namespace localspec {
namespace {

struct AvxVnni : Vectors256 {
    static constexpr int kStripeVectors = 2;
    static constexpr int kTileTokens = 6;
    static constexpr int kProductTokens = 6;
    template <int> using Dot = WideDot<AvxVnni>;

    static LOCALSPEC_INLINE Ints dot_bytes(Ints sum, Ints codes, Ints input) {
        return pinned(_mm256_dpbusd_avx_epi32(sum, codes, input));
    }
};

}  // namespace

const Isa kAvxVnni = make_isa<AvxVnni>();

}  // namespace localspec
