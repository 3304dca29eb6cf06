// The CUDA kernels' launchers, on raw pointers. Callers check shapes and indices; kernels trust them.
// A pointer is to device memory unless it is marked "host". Only Sample and ReadMemory wait for the GPU.
#pragma once

#include <vector>

#include "common/cache_layout.h"
#include "common/layer.h"
#include "common/sampling.h"
#include "common/weight_layout.h"
#include "cuda/device.h"

namespace predictor::cuda {

// out = rms_norm(x) @ weight^T + the adapter's product, then + residual, or silu(gate) * up
struct LinearJob {
  const float* x;  // [rows][inputs]
  int rows, inputs;
  const float* norm;  // [inputs], or null for no norm
  float epsilon;
  Matrix weight;
  const float* residual;  // like `out`, or null
  bool gated;             // each panel is 16 gate outputs and their 16 up outputs
  float* out;             // [rows][outputs]
  int outputs;
  LowRank adapter{};
};
void Linear(const LinearJob& job, Device& device);

// Converts plain rows into the panels of `weight`, starting at `first_panel`.
struct PackJob {
  const void* source;  // host, [rows][inputs], or rows of GGUF blocks if the format is an integer one
  Format source_format;
  int rows, inputs;
  Matrix weight;
  int first_panel;
};
void Pack(PackJob job, Device& device);

// Reads rows of `weight` back as floats.
struct EmbedJob {
  const int32_t* tokens;  // host
  int rows, inputs;
  Matrix weight;
  float* out;  // [rows][inputs]
};
void Embed(EmbedJob job, Device& device);

struct TakeRowsJob {
  const float* x;
  const int32_t* indices;  // host
  int rows, width;
  float* out;  // [rows][width]
};
void TakeRows(TakeRowsJob job, Device& device);

// The xor of `count` words, a multiple of 4.
uint32_t ReadMemory(const uint32_t* words, size_t count, Device& device);

// Rotates queries and keys, stores keys and values in the cache, and attends.
struct AttentionJob {
  const float* qkv;          // [rows][heads + 2 * kv_heads][head_dim]
  const float* frequencies;  // [head_dim / 2]
  Plan plan;                 // host
  Cache cache;
  int layer, heads, head_dim, window;
  float* out;  // [rows][heads][head_dim]
};
void Attention(const AttentionJob& job, Device& device);

// In order, so a move may overwrite a slot that an earlier one has read.
struct MoveJob {
  Cache cache;
  const Move* moves;  // host
  int count;
};
void MoveSlots(const MoveJob& job, Device& device);

struct DecoderJob {
  const float* hidden;  // [rows][hidden_size]
  float* out;           // the same
  int hidden_size, intermediate_size, heads, head_dim;
  float epsilon;
  const float* frequencies;
  std::vector<Layer> layers;
  int first_layer;
  Plan plan;  // host
  Cache cache;
};
void RunLayers(const DecoderJob& job, Device& device);

struct SampleJob {
  const float* logits;  // [rows][vocabulary]
  int rows, vocabulary;
  const RowSettings* settings;  // host
  const int32_t* tokens;        // host, the pool that spans point into
  const double* biases;         // host
  int token_count, bias_count, top_count, asked_width;
  Entry* out;  // host, [rows][Width()]

  PREDICTOR_ANYWHERE int Width() const { return 1 + 2 * top_count + asked_width; }
};
void Sample(SampleJob job, Device& device);

}  // namespace predictor::cuda
