// AVX-512 with VNNI.
#include "vectors_avx512.h"

namespace localspec {

const Isa kAvx512 = make_isa<Avx512>();

}  // namespace localspec
