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

// Consecutive rows that one expert multiplies.
struct ExpertRun {
  int expert, first_row, rows;
};

// out = RMSNorm(x) @ weight^T + addend, and then either the gate, or what `out` holds and the bias.
struct LinearJob {
  const float* x;  // [rows][inputs]
  int rows, inputs;
  RmsNorm norm;
  Matrix weight;
  float* out;  // [rows][outputs]
  int outputs;
  std::optional<Function> gate{};  // gate(g) * u, where each panel is 16 outputs g and their 16 outputs u
  bool adds = false;
  const float* bias = nullptr;       // [outputs]
  const float* addend = nullptr;     // [rows][weight.panels][kPanel]
  const int32_t* sources = nullptr;  // each row's place in x, if that is not its own
  const ExpertRun* runs = nullptr;   // for a matrix of experts
  int run_count = 1;

  ExpertRun Run(int index) const { return runs ? runs[index] : ExpertRun{0, 0, rows}; }
};

struct NormJob {
  const float* x;
  RunNorm norm;
  int rows, width;
  float* out;
};

struct ElementwiseJob {
  Function function;
  const float *x, *y;
  int y_stride;  // 0 if every row meets the same one
  int rows, width;
  float* out;
};

// out = add + the sum, in order, of each of a row's weights times the row of x at its place.
struct MixJob {
  const float *x, *add;   // `add` may be null
  const int32_t* places;  // [rows][count]
  const float* weights;   // [rows][count]
  int rows, count, width;
  float* out;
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

struct ConvolutionJob {
  const float* x;  // [rows][channels]
  ConvolutionLayer layer;
  Recurrence recurrence;
  float* out;
};

struct DeltaJob {
  const float* qkv;         // [rows][queries, keys, values]
  const float* beta_alpha;  // [rows][2][value_heads], before their functions
  DeltaLayer layer;
  Recurrence recurrence;
  float* out;  // [rows][value_heads][value_dim]
};

struct TopJob {
  const float *x, *tokens;
  int rows, width, count;
  float* out;  // [rows][columns, log-probabilities][count]
};

// Converts plain rows into the panels of `weight`, starting at `first_panel`.
struct PackJob {
  const void* source;  // [rows][inputs], or rows of stored blocks if the format is an integer one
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
  const uint32_t* masks;  // [masks][MaskWords(vocabulary)]
  int top_count, asked_width;
  Entry* out;  // [rows][Width()]

  int Width() const { return 1 + 2 * top_count + asked_width; }
};

using LinearKernel = void (*)(const LinearJob&, Team&);

// One instruction set's build of the kernels.
struct Kernels {
  const char* name;
  LinearKernel float_linear, integer_linear, sign_linear;
  void (*norm)(const NormJob&, Team&);
  void (*elementwise)(const ElementwiseJob&, Team&);
  void (*mix)(const MixJob&, Team&);
  void (*attention)(const AttentionJob&, Team&);
  void (*convolution)(const ConvolutionJob&, Team&);
  void (*delta_rule)(const DeltaJob&, Team&);
  void (*top)(const TopJob&, Team&);
  void (*pack)(const PackJob&, Team&);
  void (*embed)(const EmbedJob&, Team&);
  void (*sample)(const SampleJob&, Team&);
  uint32_t (*read_memory)(const uint8_t*, size_t, Team&);

  void Linear(const LinearJob& job, Team& team) const {
    const Format format = job.weight.format;
    (format == Format::kInt1 ? sign_linear : IsInteger(format) ? integer_linear : float_linear)(job, team);
  }

  // For an instruction set that adds to this one only what some products use.
  template <typename Kernel>
  Kernels With(const char* own_name, Kernel Kernels::* which, Kernel own) const {
    Kernels changed = *this;
    changed.name = own_name, changed.*which = own;
    return changed;
  }
};

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Bf16, kNeon, kNeonI8mm;
extern const LinearKernel kVbmiSignLinear;

// Those that this CPU can run, from the plainest to the fastest.
const std::vector<const Kernels*>& SupportedKernels();

}  // namespace predictor::cpu
