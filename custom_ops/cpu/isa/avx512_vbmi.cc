// AVX-512 with a byte shuffle over the whole vector, which doubles the rate of int1 matrices. It changes no
// bit, so it is no instruction set of its own.
#include "cpu/isa/prelude.h"

#if defined(__x86_64__)
namespace predictor::cpu {
PREDICTOR_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")
namespace {

#include "cpu/isa/avx512_layer.h"

constexpr bool kHasBf16Dot = false;

#include "cpu/kernels/products.h"

PREDICTOR_INLINE Words Pick(Words table, Words indices) {
  return Words(_mm512_permutexvar_epi8(__m512i(indices), __m512i(table)));
}

// A lane is an output. Each of its bytes picks from another of four tables, and a dot product adds them.
struct PermutedDots {
  static constexpr int kMostRows = 8;

  template <int kRows>
  static PREDICTOR_INLINE void Run(const uint8_t* codes, const SignTables* tables, Ints (&dots)[kRows][2]) {
    const Words lanes = Words(LaneIndices()), quarters = Splat<Words>(0x30201000U);
    const Words by_output = ((lanes & 3) * 4 + (lanes >> 2)) * 0x01010101 + quarters;
    PREDICTOR_UNROLL
    for (int r = 0; r < kRows; ++r) dots[r][0] = dots[r][1] = Splat<Ints>(tables[r].least);
#pragma GCC unroll 1
    for (int group = 0; group < kSignGroups; ++group, codes += kStepBytes) {
      const Words first = Pick(Load<Words>(codes), by_output);
      const Words second = Pick(Load<Words>(codes + kSignHalfBytes), by_output);
      PREDICTOR_UNROLL
      for (int nibble = 0; nibble < 2; ++nibble) {
        const Words picks[] = {(first >> 4 * nibble & 0x0f0f0f0f) | quarters,
                               (second >> 4 * nibble & 0x0f0f0f0f) | quarters};
        PREDICTOR_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Words table = Load<Words>(tables[r].entries[group][nibble]);
          asm("" : "+v"(table));  // or each use would load it again
          PREDICTOR_UNROLL
          for (int half = 0; half < 2; ++half)
            dots[r][half] = Dot(dots[r][half], Pick(table, picks[half]), Splat<Words>(0x02020202U));
        }
      }
    }
  }
};

}  // namespace
PREDICTOR_TARGET_END

extern const LinearKernel kVbmiSignLinear = SignLinear<PermutedDots>;

}  // namespace predictor::cpu
#endif
