// The thin layer that both AVX-512 builds share. portable.cc says what each piece means.
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
constexpr int kFloatTileRows = 12, kIntegerTileRows = 6;
constexpr int kWideIntegerSums = 16;
constexpr int kMostCompactTiles = 4;
constexpr int kPrefetchBytes = 8192;

#include "cpu/kernels/vectors.h"

PREDICTOR_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

PREDICTOR_INLINE Floats AddProduct(Floats sum, Floats a, Floats b) { return MulAdd(a, b, sum); }

template <typename V>
PREDICTOR_INLINE V InOrder(V sums) {
  return sums;
}

PREDICTOR_INLINE bool Any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)) != 0; }

PREDICTOR_INLINE Ints LoadBytes(const int8_t* from) {
  return Ints(_mm512_cvtepi8_epi32(Load<__m128i>(from)));
}

PREDICTOR_INLINE Floats LoadHalves(const void* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }

PREDICTOR_INLINE void StoreHalves(void* to, Floats values) {
  Store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PREDICTOR_INLINE TwoWords Interleave(Words even, Words odd) {
  return {Words(_mm512_unpacklo_epi8(__m512i(even), __m512i(odd))),
          Words(_mm512_unpackhi_epi8(__m512i(even), __m512i(odd)))};
}

PREDICTOR_INLINE Bytes Narrow(Ints values) { return Bytes(_mm512_cvtepi32_epi8(__m512i(values))); }

PREDICTOR_INLINE Words LoadTable(const void* from) {
  return Words(_mm512_broadcast_i32x4(Load<__m128i>(from)));
}

PREDICTOR_INLINE Words LookUp(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

#define PREDICTOR_DOTS "cpu/kernels/dots_wide.h"
constexpr bool kHasUnsignedDot = true;

PREDICTOR_INLINE Ints Dot(Ints sums, Words codes, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
}
