// AVX2 with FMA.
#include "cpu/isa/prelude.h"

#if defined(__x86_64__)
namespace predictor::cpu {
PREDICTOR_TARGET_BEGIN("avx2,fma,f16c")
namespace {

#include "cpu/isa/avx2_layer.h"

constexpr int kWideIntegerSums = 12;

// In each 16-bit lane, the saturated sum of 2 unsigned codes times 2 signed activations.
PREDICTOR_INLINE Halves MultiplyBytes(Words codes, Words x) {
  return Halves(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
}

// In each 32-bit lane, the sum of 2 signed products.
PREDICTOR_INLINE Ints MultiplyHalves(Halves a, Halves b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

#define PREDICTOR_DOTS "cpu/kernels/dots_narrow.h"
#include "cpu/kernels/all.h"

}  // namespace
PREDICTOR_TARGET_END

extern const Kernels kAvx2 = PREDICTOR_KERNELS("avx2");

}  // namespace predictor::cpu
#endif
