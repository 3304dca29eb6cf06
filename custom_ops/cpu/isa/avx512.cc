// AVX-512 with VNNI.
#include "cpu/isa/prelude.h"

#if defined(__x86_64__)
namespace predictor::cpu {
PREDICTOR_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace {

#include "cpu/isa/avx512_layer.h"

constexpr bool kHasBf16Dot = false;

#include "cpu/kernels/all.h"

}  // namespace
PREDICTOR_TARGET_END

extern const Kernels kAvx512 = PREDICTOR_KERNELS("avx512");

}  // namespace predictor::cpu
#endif
