// The thin layer for any CPU, in the compiler's generic 128-bit vectors. It also documents what each
// instruction set's layer provides.
#include "cpu/isa/prelude.h"

namespace predictor::cpu {
namespace {

constexpr int kLanes = 4;
// Vectors that a tile may hold as running sums, leaving the other registers for its operands.
constexpr int kAccumulators = 8;
// The most rows in a tile of the matrix product. An integer tile has a group's integer sums beside the float
// ones.
constexpr int kFloatTileRows = 4, kIntegerTileRows = 2;
// The most sums of an integer tile that is wider than two vectors.
constexpr int kWideIntegerSums = 4;
// If a compact panel has more tiles than this, the first keeps it expanded for the others.
constexpr int kMostCompactTiles = 4;
// How far ahead a single sweep asks for weights.
constexpr int kPrefetchBytes = 8192;
// Whether DotPairs multiplies bfloat16 by bfloat16; if not, activations stay float32.
constexpr bool kHasBf16Dot = false;

#include "cpu/kernels/vectors.h"

// a * b + c. Whether it rounds once or twice is fixed for an instruction set.
PREDICTOR_INLINE Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

// The same, in the inner loop of a tile.
PREDICTOR_INLINE Floats AddProduct(Floats sum, Floats a, Floats b) { return MulAdd(a, b, sum); }

// Has the compiler finish this sum here, in a register, where an instruction set needs that for speed.
template <typename V>
PREDICTOR_INLINE V InOrder(V sums) {
  return sums;
}

PREDICTOR_INLINE bool Any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

PREDICTOR_INLINE Ints LoadBytes(const int8_t* from) {
  return __builtin_convertvector(Load<Bytes>(from), Ints);
}

PREDICTOR_INLINE Floats LoadHalves(const void* from) {
  const Words bits = __builtin_convertvector(Load<Shorts>(from), Words);
  const Words magnitude = bits & 0x7fff;
  // Multiplying by 2^112 moves the exponent's bias, and normalises subnormals.
  const Words finite = Words(Floats(magnitude << 13) * 0x1p112f);
  return Floats((magnitude >= 0x7c00 ? finite | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

// Rounds to nearest even. The values are within float16's range, or NaN.
PREDICTOR_INLINE void StoreHalves(void* to, Floats values) {
  const Words magnitude = Words(values) & 0x7fffffff;
  const Words normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, a float32's last bit is worth float16's smallest subnormal.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
  const Words finite = magnitude < (113U << 23) ? subnormal : normal;
  const Words bits =
      (magnitude > 0x7f800000 ? Splat<Words>(0x7e00U) : finite) | (Words(values) >> 16 & 0x8000);
  Store(to, __builtin_convertvector(bits, Shorts));
}

// Takes bytes from each in turn. Of every 16 bytes, the first 8 go to `first` and the others to `second`.
PREDICTOR_INLINE TwoWords Interleave(Words even, Words odd) {
  typedef uint8_t Sixteen __attribute__((vector_size(16)));
  const Sixteen a = Sixteen(even), b = Sixteen(odd);
  return {Words(Sixteen{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3], a[4], b[4], a[5], b[5], a[6], b[6],
                        a[7], b[7]}),
          Words(Sixteen{a[8], b[8], a[9], b[9], a[10], b[10], a[11], b[11], a[12], b[12], a[13], b[13], a[14],
                        b[14], a[15], b[15]})};
}

// The values fit in a signed byte.
PREDICTOR_INLINE Bytes Narrow(Ints values) { return __builtin_convertvector(values, Bytes); }

// LookUp replaces each byte of `indices`, which is under 16, by that byte of a 16-byte table.
PREDICTOR_INLINE Words LoadTable(const void* from) { return Load<Words>(from); }

PREDICTOR_INLINE Words LookUp(Words table, Words indices) {
  typedef uint8_t Sixteen __attribute__((vector_size(16)));
  Sixteen found;
  for (int i = 0; i < 16; ++i) found[i] = Sixteen(table)[Sixteen(indices)[i]];
  return Words(found);
}

// If not, Dot takes its codes as signed, and 8-bit ones are centred for it.
constexpr bool kHasUnsignedDot = true;

// In each lane, adds 4 unsigned codes times 4 signed activations.
PREDICTOR_INLINE Ints Dot(Ints sums, Words codes, Words x) {
  typedef int16_t Pairs __attribute__((vector_size(16)));
  const Words even = Words(Pairs(codes & 0x00ff00ff) * (Pairs(x << 8 & 0xff00ff00) >> 8));
  const Words odd = Words(Pairs(codes >> 8 & 0x00ff00ff) * (Pairs(x) >> 8));
  return sums + (Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) + (Ints(odd) >> 16);
}

// The header that builds a group's dot products from those.
#define PREDICTOR_DOTS "cpu/kernels/dots_wide.h"
#include "cpu/kernels/all.h"

}  // namespace

extern const Kernels kPortable = PREDICTOR_KERNELS("portable");

}  // namespace predictor::cpu
