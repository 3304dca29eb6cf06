// NEON with the dot product: Apple's M1, Graviton2, Ampere Altra and later.
#include "cpu/isa/prelude.h"

#if defined(__aarch64__)
namespace predictor::cpu {
#if defined(__clang__)
PREDICTOR_TARGET_BEGIN("dotprod")
#else
PREDICTOR_TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif
namespace {

#include "cpu/isa/neon_layer.h"

constexpr int kIntegerTileRows = 4;
constexpr bool kHasUnsignedDot = false;

PREDICTOR_INLINE Ints Dot(Ints sums, Words codes, Words x) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(x)));
}

#define PREDICTOR_DOTS "cpu/kernels/dots_wide.h"
#include "cpu/kernels/all.h"

}  // namespace
PREDICTOR_TARGET_END

extern const Kernels kNeon = PREDICTOR_KERNELS("neon");

}  // namespace predictor::cpu
#endif
