// The thin layer that both AVX-512 builds share. portable.cc says what each piece means.
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;

#include "cpu/kernels/vectors.h"

PREDICTOR_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

PREDICTOR_INLINE bool Any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)) != 0; }

PREDICTOR_INLINE Floats LoadHalves(const void* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }

PREDICTOR_INLINE void StoreHalves(void* to, Floats values) {
  Store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PREDICTOR_INLINE Words Select(uint32_t mask, Words a, Words b) {
  return Words(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), _mm512_set1_epi32(mask), 0xe4));
}

PREDICTOR_INLINE Bytes Narrow(Ints values) { return Bytes(_mm512_cvtepi32_epi8(__m512i(values))); }

PREDICTOR_INLINE Words LoadTable(const void* from) {
  return Words(_mm512_broadcast_i32x4(Load<__m128i>(from)));
}

PREDICTOR_INLINE Words LookUp(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

template <int kBits>
PREDICTOR_INLINE Ints DotBegin(int32_t bias) {
  return Splat<Ints>(bias);
}

template <int kBits>
PREDICTOR_INLINE Ints Dot(Ints sums, Words codes, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
}

template <int kBits>
PREDICTOR_INLINE Ints DotEnd(Ints sums, int32_t /*bias*/) {
  return sums;
}
