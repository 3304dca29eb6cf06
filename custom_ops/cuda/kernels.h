// The CUDA kernels' launchers, on raw pointers. Callers check shapes and indices; kernels trust them.
// A pointer is to device memory unless it is marked "host". Only Sample and ReadMemory wait for the GPU.
#pragma once

#include "common/cache_layout.h"
#include "common/program.h"
#include "common/sampling.h"
#include "common/weight_layout.h"
#include "cuda/device.h"

namespace predictor::cuda {

void Run(program::Program& program, Device& device);

// Converts plain rows into the panels of `weight`, starting at `first_panel`.
struct PackJob {
  const void* source;  // host, [rows][inputs], or rows of stored blocks if the format is an integer one
  Format source_format;
  int rows, inputs;
  Matrix weight;
  int first_panel;
};
void Pack(PackJob job, Device& device);

// Reads rows of `weight` back as floats.
struct EmbedJob {
  const int32_t* tokens;  // host, or null to take them from `numbers`
  int rows, inputs;
  Matrix weight;
  float* out;                      // [rows][inputs]
  const float* numbers = nullptr;  // [rows][stride], whose first column is read by ColumnOf
  int stride = 0, table_rows = 0;
};
void Embed(EmbedJob job, Device& device);

// The xor of `count` words, a multiple of 4.
uint32_t ReadMemory(const uint32_t* words, size_t count, Device& device);

// In order, so a move may overwrite a slot that an earlier one has read.
struct MoveJob {
  Cache cache;
  const Move* moves;  // host
  int count;
};
void MoveSlots(const MoveJob& job, Device& device);

struct SampleJob {
  const float* logits;  // [rows][vocabulary]
  int rows, vocabulary;
  const RowSettings* settings;  // host
  const int32_t* tokens;        // host, the pool that spans point into
  const double* biases;         // host
  const uint32_t* masks;        // host, [masks][MaskWords(vocabulary)]
  int token_count, bias_count, top_count, asked_width;
  Entry* out;  // host, [rows][Width()]

  PREDICTOR_ANYWHERE int Width() const { return 1 + 2 * top_count + asked_width; }
};
void Sample(SampleJob job, Device& device);

}  // namespace predictor::cuda
