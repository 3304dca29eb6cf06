// Everything that the kernels include, read before an instruction set is switched on.
//
// The linker keeps one copy of each inline function. Were the standard library's compiled with AVX-512 on,
// that copy could end up in the portable path and crash another CPU. So no file gets an -m flag: only the
// code between PREDICTOR_TARGET_BEGIN and _END, all in an unnamed namespace, uses the wider instructions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
// GCC 12's own AVX-512 intrinsics trip these two warnings.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/kernels.h"
#include "cpu/ranking.h"
#include "cpu/scratch.h"

#define PREDICTOR_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define PREDICTOR_TARGET_BEGIN(features) \
  PREDICTOR_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PREDICTOR_TARGET_END PREDICTOR_PRAGMA(clang attribute pop)
#else
#define PREDICTOR_TARGET_BEGIN(features) \
  PREDICTOR_PRAGMA(GCC push_options) PREDICTOR_PRAGMA(GCC target(features))
#define PREDICTOR_TARGET_END PREDICTOR_PRAGMA(GCC pop_options)
#endif

#define PREDICTOR_INLINE inline __attribute__((always_inline))
#define PREDICTOR_LAMBDA __attribute__((always_inline))
// For loops over an array of accumulators, which stays in registers only if they are fully unrolled.
#define PREDICTOR_UNROLL PREDICTOR_PRAGMA(GCC unroll 32)

#define PREDICTOR_KERNELS(name)                                        \
  {name,        Linear<false>, Linear<true>, SignLinear<ShuffledDots>, \
   Norm,        Elementwise,   Mix,          Attention,                \
   Convolution, DeltaRule,     Top,          Pack,                     \
   Embed,       Sample,        ReadMemory}
