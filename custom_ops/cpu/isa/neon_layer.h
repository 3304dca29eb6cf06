// The thin layer that both Arm builds share. portable.cc says what each piece means. The tiles' sizes follow
// from the 32 registers, and have not been timed.
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
constexpr int kFloatTileRows = 4;
constexpr int kWideIntegerSums = 16;
constexpr int kMostCompactTiles = 2;
constexpr int kPrefetchBytes = 4096;
constexpr bool kHasBf16Dot = false;

#include "cpu/kernels/vectors.h"

PREDICTOR_INLINE Floats MulAdd(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

PREDICTOR_INLINE Floats AddProduct(Floats sum, Floats a, Floats b) { return MulAdd(a, b, sum); }

template <typename V>
PREDICTOR_INLINE V InOrder(V sums) {
  asm volatile("" : "+w"(sums));
  return sums;
}

PREDICTOR_INLINE bool Any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }

PREDICTOR_INLINE Ints LoadBytes(const int8_t* from) {
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(Load<uint32_t>(from))))));
}

PREDICTOR_INLINE Floats LoadHalves(const void* from) { return Floats(vcvt_f32_f16(Load<float16x4_t>(from))); }

PREDICTOR_INLINE void StoreHalves(void* to, Floats values) { Store(to, vcvt_f16_f32(float32x4_t(values))); }

PREDICTOR_INLINE TwoWords Interleave(Words even, Words odd) {
  return {Words(vzip1q_u8(uint8x16_t(even), uint8x16_t(odd))),
          Words(vzip2q_u8(uint8x16_t(even), uint8x16_t(odd)))};
}

PREDICTOR_INLINE Bytes Narrow(Ints values) { return __builtin_convertvector(values, Bytes); }

PREDICTOR_INLINE Words LoadTable(const void* from) { return Load<Words>(from); }

PREDICTOR_INLINE Words LookUp(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}
