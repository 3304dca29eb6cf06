#pragma once

#include "cuda_runtime.h"

inline _Float16 __float2half_rn(float value) { return static_cast<_Float16>(value); }
inline float __half2float(_Float16 value) { return value; }
inline uint16_t __half_as_ushort(_Float16 value) { return emulation::BitCast<uint16_t>(value); }
inline _Float16 __ushort_as_half(uint16_t bits) { return emulation::BitCast<_Float16>(bits); }
