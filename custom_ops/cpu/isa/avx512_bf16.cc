// AVX-512 with VNNI and the bfloat16 dot product, which doubles the rate of bfloat16 matrices.
#include "cpu/isa/prelude.h"

#if defined(__x86_64__)
namespace predictor::cpu {
PREDICTOR_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
namespace {

#include "cpu/isa/avx512_layer.h"

constexpr bool kHasBf16Dot = true;

PREDICTOR_INLINE Floats DotPairs(Floats sums, Words weights, Words x) {
  return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(x));
}

#include "cpu/kernels/products.h"

}  // namespace
PREDICTOR_TARGET_END

extern const Kernels kAvx512Bf16 = kAvx512.With("avx512_bf16", &Kernels::float_linear, Linear<false>);

}  // namespace predictor::cpu
#endif
