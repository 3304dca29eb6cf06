// The thin layer for AVX2 with FMA. portable.cc says what each piece means.
#include "cpu/isa/prelude.h"

#if defined(__x86_64__)
namespace predictor::cpu {
PREDICTOR_TARGET_BEGIN("avx2,fma,f16c")
namespace {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
// Measured on Zen 3. A sixth row leaves too few of the 16 registers to unpack the weights.
constexpr int kFloatTileRows = 5, kIntegerTileRows = 5;
constexpr int kMostCompactTiles = 2;
constexpr int kPrefetchBytes = 4096;
constexpr bool kHasBf16Dot = false;

#include "cpu/kernels/vectors.h"

PREDICTOR_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Left free, GCC makes a group's products before it adds any, and keeps them on the stack.
template <typename V>
PREDICTOR_INLINE V InOrder(V sums) {
  asm volatile("" : "+x"(sums));
  return sums;
}

PREDICTOR_INLINE bool Any(Ints mask) { return _mm256_movemask_ps(Floats(mask)) != 0; }

PREDICTOR_INLINE Floats LoadHalves(const void* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

PREDICTOR_INLINE void StoreHalves(void* to, Floats values) {
  Store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PREDICTOR_INLINE TwoWords Interleave(Words even, Words odd) {
  return {Words(_mm256_unpacklo_epi8(__m256i(even), __m256i(odd))),
          Words(_mm256_unpackhi_epi8(__m256i(even), __m256i(odd)))};
}

PREDICTOR_INLINE Bytes Narrow(Ints values) {
  const __m128i pairs =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(pairs, pairs)));
}

PREDICTOR_INLINE Words LoadTable(const void* from) {
  return Words(_mm256_broadcastsi128_si256(Load<__m128i>(from)));
}

PREDICTOR_INLINE Words LookUp(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

PREDICTOR_INLINE Ints AddPairs(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

// maddubs saturates at 16 bits. A whole group of 4-bit or 1-bit products stays under that (8 * 2 * 15 * 127),
// so it is summed there. 8-bit codes would not, so they are centred and their sign is moved to the
// activation.
template <int kBits>
PREDICTOR_INLINE Ints DotBegin(int32_t bias) {
  return Splat<Ints>(kBits == 6 ? bias : 0);
}

template <int kBits>
PREDICTOR_INLINE Ints Dot(Ints sums, Words codes, Words x) {
  if constexpr (kBits == 8) {
    const __m256i centred = __m256i(codes ^ 0x80808080);
    return sums +
           AddPairs(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(__m256i(x), centred)));
  }
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes), __m256i(x));
  return kBits <= 4 ? Ints(_mm256_add_epi16(__m256i(sums), pairs)) : sums + AddPairs(pairs);
}

template <int kBits>
PREDICTOR_INLINE Ints DotEnd(Ints sums, int32_t bias) {
  return kBits <= 4 ? AddPairs(__m256i(sums)) + bias : sums;
}

#include "cpu/kernels/all.h"

}  // namespace
PREDICTOR_TARGET_END

extern const Kernels kAvx2 = PREDICTOR_KERNELS("avx2");

}  // namespace predictor::cpu
#endif
