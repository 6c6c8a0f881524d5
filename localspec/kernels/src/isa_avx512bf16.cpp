// What AVX-512 gains on a CPU that multiplies BF16 in pairs. Activations are rounded to BF16, as llama.cpp's are.
#include "vectors_avx512.h"

namespace localspec {
namespace {

struct PairStep {
    using Operand = __m512bh;
    static constexpr int kWeightBytes = 2;
    static constexpr int kInputBytes = 2;
    static constexpr int kColumns = kPairedColumns;

    static LOCALSPEC_INLINE Operand load_weights(const char *weights) { return load_inputs(weights); }
    static LOCALSPEC_INLINE Operand load_inputs(const char *inputs) { return read<Operand>(inputs); }
    static LOCALSPEC_INLINE __m512 add(__m512 sum, Operand weights, Operand inputs) {
        return _mm512_dpbf16_ps(sum, weights, inputs);
    }
};

void narrow(const float *values, int64_t count, uint8_t *out) {
    for (int64_t c = 0; c < count; c += kPairedColumns)
        write(out + 2 * c, _mm512_cvtne2ps_pbh(Avx512::load(values + c + Avx512::kLanes), Avx512::load(values + c)));
}

}  // namespace

const PairedKernels kAvx512Bf16 = {narrow, Unquantized<Avx512, PairStep>::multiply};

}  // namespace localspec
