// A program for one pass: its instructions, with every operand checked and every row count known.
// predictor/ops/program.py says what each computes.
#pragma once

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "common/cache_layout.h"
#include "common/recurrence.h"
#include "common/weight_layout.h"

namespace predictor {

// Beside a matrix W, makes its product W x + up (down x). The rank counts as whole panels: padding is zeros.
struct LowRank {
  Matrix down, up;

  bool IsPresent() const { return down.data != nullptr; }
  int PaddedRank() const { return down.panels * kPanel; }
  int PaddedOutputs() const { return up.panels * kPanel; }
};

struct RmsNorm {
  const float* weight;  // null for no norm
  float epsilon;
};

struct Rope {
  const float *frequencies, *long_frequencies;  // [head_dim / 2]; the same, but for LongRoPE
  float magnitude;

  constexpr float Angle(int position, int pair) const {
    return position < 0 ? static_cast<float>(~position) * long_frequencies[pair]
                        : static_cast<float>(position) * frequencies[pair];
  }
  constexpr float Magnitude(int pair) const { return frequencies[pair] ? magnitude : 1; }
};

struct AttentionVariant {
  const float *query_norm, *key_norm;  // [head_dim], or null: an RMSNorm of each head, before RoPE
  float epsilon;
  int window;      // how many of its last logical positions a row sees, or 0 for all
  float scale;     // of scores
  float soft_cap;  // if not 0, a score becomes soft_cap * tanh(score / soft_cap)
};

// What an elementwise step does. A gate is kSilu or kGelu.
enum class Function { kAdd, kMultiply, kSilu, kGelu, kSigmoid, kTanh };

// GELU's tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.0713548163f;

constexpr bool IsBinary(Function function) { return function <= Function::kMultiply; }

// Of each run of `size` values in a row. With a bias it is a LayerNorm.
struct RunNorm {
  RmsNorm norm;  // its weight is as wide as the row
  int size;
  const float* bias;
};

// A tensor of columns is on the device, where no check reaches it.
constexpr int ColumnOf(float column, int width) {
  return column >= 0 && column < width ? static_cast<int>(column) : 0;
}

// Which experts a row goes to, and with what weights.
struct Router {
  int experts, chosen;
  bool renormalises;
  const float* bias;  // [experts] or null: it counts in the choice, and not in the weights
};

constexpr int kMostExperts = 1024;
constexpr int kMostTop = 64;

// What experts are chosen by. It is above -infinity, and never NaN.
constexpr float RouterScore(float chance, const Router& router, int expert) {
  const float score = router.bias ? chance + router.bias[expert] : chance;
  return score > -1e30f ? score : -1e30f;
}

namespace program {

// Names the result of an earlier instruction, by that one's place in the program.
using Value = int;
constexpr Value kNone = -1;

struct Input {};

struct Embed {
  Matrix table;
  const int32_t* tokens;  // host
};

struct Take {
  Value x;
  const int32_t* rows;  // host
  bool takes_all;       // in their order
};

struct Linear {
  Value x;
  Matrix weight;
  RmsNorm norm;
  LowRank adapter;
  std::optional<Function> gate;
  Value add;
  const float* bias;
};

struct Norm {
  Value x;
  RunNorm norm;
};

struct Elementwise {
  Function function;
  Value x, y;
  const float* vector;  // for every row, if y is kNone
};

struct Join {
  std::vector<Value> parts;
};

struct Permute {
  Value x;
  const float* columns;
};

struct Experts {
  Value x, logits;
  Router router;
  int inner;
  Matrix gate_up, down;
  LowRank gate_up_adapter, down_adapter;
  Function gate;
  Value add;
};

struct Attention {
  Value qkv;
  Rope rope;
  int heads, head_dim, layer;
  AttentionVariant variant;
  Cache cache;
  Plan plan;  // host

  bool RotatesLike(const Attention& other) const {
    return plan.rows == other.plan.rows && rope.frequencies == other.rope.frequencies &&
           rope.long_frequencies == other.rope.long_frequencies && rope.magnitude == other.rope.magnitude &&
           head_dim == other.head_dim;
  }

  // Whether the two can share all that is worked out from the plan.
  bool IsLike(const Attention& other) const {
    return RotatesLike(other) && cache.data == other.cache.data && plan.tables == other.plan.tables &&
           heads == other.heads;
  }
};

struct Convolution {
  Value x;
  ConvolutionLayer layer;
  Recurrence recurrence;
};

struct DeltaRule {
  Value qkv, beta_alpha;
  DeltaLayer layer;
  Recurrence recurrence;
};

struct Top {
  Value x;
  const float* tokens;  // for each of x's columns, or null
};

struct Lookup {
  Value x;  // whose first column is read by ColumnOf
  Matrix table;
  int table_rows;
};

struct Instruction {
  // In the order of their opcodes.
  std::variant<Input, Embed, Take, Linear, Norm, Elementwise, Join, Attention, Permute, Experts, Convolution,
               DeltaRule, Top, Lookup>
      operation;
  int rows, width;  // of its result. With no rows there is nothing to run
  // The result, in float32. An input and an output come with their memory; a back end places the others.
  float* data = nullptr;
  int readers = 0;
  Value last_reader = kNone;

  size_t Size() const { return static_cast<size_t>(rows) * width; }

  template <typename T>
  const T* As() const {
    return std::get_if<T>(&operation);
  }
};

using Program = std::vector<Instruction>;

// Results whose lives don't overlap share a buffer.
struct Buffers {
  std::vector<int> of_value;  // kNone where it needs none
  std::vector<size_t> sizes;  // in floats
};

// A residual that is read for the last time is added to in place, and taking every row then moves nothing.
// `is_stored(value)` is false where a back end hands a result on in a form of its own.
template <typename IsStored>
Buffers PlanBuffers(const Program& program, const IsStored& is_stored) {
  Buffers buffers{std::vector<int>(program.size(), kNone), {}};
  std::vector<Value> busy_until;
  for (Value value = 0; value < static_cast<Value>(program.size()); ++value) {
    const Instruction& own = program[value];
    if (own.data || !own.rows || !is_stored(value)) continue;
    const Linear* linear = own.As<Linear>();
    const Take* take = own.As<Take>();
    const Value source = linear ? linear->add : take && take->takes_all ? take->x : kNone;
    int buffer = source != kNone && program[source].last_reader == value ? buffers.of_value[source] : kNone;
    if (buffer == kNone) {
      buffer = 0;
      while (buffer < static_cast<int>(busy_until.size()) && busy_until[buffer] >= value) ++buffer;
    }
    if (buffer == static_cast<int>(busy_until.size())) busy_until.push_back(0), buffers.sizes.push_back(0);
    busy_until[buffer] = std::max(own.last_reader, value);
    buffers.sizes[buffer] = std::max(buffers.sizes[buffer], own.Size());
    buffers.of_value[value] = buffer;
  }
  return buffers;
}

// `memory` has an address for each buffer.
inline void Place(Program& program, const Buffers& buffers, const std::vector<float*>& memory) {
  for (size_t value = 0; value < program.size(); ++value)
    if (buffers.of_value[value] != kNone) program[value].data = memory[buffers.of_value[value]];
}

}  // namespace program
}  // namespace predictor
