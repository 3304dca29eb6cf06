// AVX2 with the 256-bit VNNI of Intel's cores since Alder Lake.
#include "cpu/isa/prelude.h"

#if defined(PREDICTOR_HAS_AVX_VNNI)
namespace predictor::cpu {
PREDICTOR_TARGET_BEGIN("avx2,fma,f16c,avxvnni")
namespace {

#include "cpu/isa/avx2_layer.h"

constexpr int kWideIntegerSums = 8;
constexpr bool kHasUnsignedDot = true;

PREDICTOR_INLINE Ints Dot(Ints sums, Words codes, Words x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(x)));
}

#define PREDICTOR_DOTS "cpu/kernels/dots_wide.h"
#include "cpu/kernels/products.h"

}  // namespace
PREDICTOR_TARGET_END

extern const Kernels kAvxVnni = kAvx2.With("avx_vnni", &Kernels::integer_linear, Linear<true>);

}  // namespace predictor::cpu
#endif
