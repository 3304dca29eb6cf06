// NEON with the 8-bit matrix product: Apple's M2, Graviton3, AmpereOne and later.
#include "cpu/isa/prelude.h"

#if defined(__aarch64__)
namespace predictor::cpu {
#if defined(__clang__)
PREDICTOR_TARGET_BEGIN("i8mm")
#else
PREDICTOR_TARGET_BEGIN("arch=armv8.2-a+i8mm")
#endif
namespace {

#include "cpu/isa/neon_layer.h"

constexpr int kIntegerTileRows = 8;
constexpr bool kHasUnsignedDot = true;

PREDICTOR_INLINE Ints Dot(Ints sums, Words codes, Words x) {
  return Ints(vusdotq_s32(int32x4_t(sums), uint8x16_t(codes), int8x16_t(x)));
}

// Lane 2i + j gains the dot product of half i of `codes` and half j of `x`.
PREDICTOR_INLINE Ints MatrixDot(Ints sums, Words codes, Words x) {
  return Ints(vusmmlaq_s32(int32x4_t(sums), uint8x16_t(codes), int8x16_t(x)));
}

PREDICTOR_INLINE Words LoadEights(const int8_t* first, const int8_t* second) {
  return Words(vcombine_s8(vld1_s8(first), vld1_s8(second)));
}

// (a0 b0 a1 b1) and (a2 b2 a3 b3)
PREDICTOR_INLINE TwoWords InterleaveWords(Words a, Words b) {
  return {Words(vzip1q_u32(uint32x4_t(a), uint32x4_t(b))), Words(vzip2q_u32(uint32x4_t(a), uint32x4_t(b)))};
}

// (a0 a2 b0 b2) and (a1 a3 b1 b3)
PREDICTOR_INLINE TwoWords SeparateWords(Words a, Words b) {
  return {Words(vuzp1q_u32(uint32x4_t(a), uint32x4_t(b))), Words(vuzp2q_u32(uint32x4_t(a), uint32x4_t(b)))};
}

#define PREDICTOR_DOTS "cpu/kernels/dots_matrix.h"
#include "cpu/kernels/products.h"

}  // namespace
PREDICTOR_TARGET_END

extern const Kernels kNeonI8mm = kNeon.With("neon_i8mm", &Kernels::integer_linear, Linear<true>);

}  // namespace predictor::cpu
#endif
