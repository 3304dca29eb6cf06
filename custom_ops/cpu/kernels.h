// The CPU kernels, on raw pointers. Callers check shapes and indices; kernels trust them.
#pragma once

#include <cstdint>
#include <vector>

#include "common/cache_layout.h"
#include "common/program.h"
#include "common/sampling.h"
#include "common/weight_layout.h"
#include "cpu/team.h"

#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>)  // GCC 11, Clang 12
#define PREDICTOR_HAS_AVX_VNNI
#endif

namespace predictor::cpu {

// out = finish(RMSNorm(x) @ weight^T + addend) + bias
struct LinearJob {
  enum Finish {
    kStore,
    kAdd,     // onto what `out` holds
    kSwiGlu,  // silu(gate) * up, where each panel is 16 gate outputs and their 16 up outputs
  };

  const float* x;  // [rows][inputs]
  int rows, inputs;
  RmsNorm norm;
  Matrix weight;
  Finish finish;
  float* out;  // [rows][outputs]
  int outputs;
  const float* bias = nullptr;    // [outputs]
  const float* addend = nullptr;  // [rows][weight.panels][kPanel]
};

// Applies RoPE, stores keys and values in the cache, and attends.
struct AttentionJob {
  const float* qkv;       // [rows][heads + 2 * kv_heads][head_dim]
  const float* rotation;  // [rows][cos, sin][head_dim / 2]
  Plan plan;
  Cache cache;
  int layer, heads, head_dim;
  float* out;  // [rows][heads][head_dim]
  AttentionVariant variant;
};

// Converts plain rows into the panels of `weight`, starting at `first_panel`.
struct PackJob {
  const void* source;  // [rows][inputs], or rows of GGUF blocks if the format is an integer one
  Format source_format;
  int rows, inputs;
  Matrix weight;
  int first_panel;
};

// Reads rows of `weight` back as floats.
struct EmbedJob {
  const int32_t* tokens;
  int rows, inputs;
  Matrix weight;
  float* out;  // [rows][inputs]
};

struct SampleJob {
  const float* logits;  // [rows][vocabulary]
  int rows, vocabulary;
  const RowSettings* settings;
  const int32_t* tokens;  // the pool that spans point into
  const double* biases;
  int top_count, asked_width;
  Entry* out;  // [rows][Width()]

  int Width() const { return 1 + 2 * top_count + asked_width; }
};

// One instruction set's build of the kernels.
struct Kernels {
  const char* name;
  void (*linear)(const LinearJob&, Team&);
  void (*attention)(const AttentionJob&, Team&);
  void (*pack)(const PackJob&, Team&);
  void (*embed)(const EmbedJob&, Team&);
  void (*sample)(const SampleJob&, Team&);
  uint32_t (*read_memory)(const uint8_t*, size_t, Team&);
};

// Those that this CPU can run, from the plainest to the fastest.
const std::vector<const Kernels*>& SupportedKernels();

}  // namespace predictor::cpu
