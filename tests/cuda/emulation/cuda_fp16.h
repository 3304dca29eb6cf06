#pragma once

#include "cuda_runtime.h"

using __half = _Float16;
struct alignas(4) __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return emulation::BitCast<__half>(bits); }
inline float __half2float(__half value) { return value; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline __half2 __floats2half2_rn(float x, float y) {
  return {static_cast<__half>(x), static_cast<__half>(y)};
}
inline __half2 __hsub2_rn(__half2 a, __half2 b) {
  return __floats2half2_rn(float{a.x} - b.x, float{a.y} - b.y);
}
inline __half2 __hmul2_rn(__half2 a, __half2 b) {
  return __floats2half2_rn(float{a.x} * b.x, float{a.y} * b.y);
}
