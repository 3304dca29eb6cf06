#include "cpu/program.h"

#include <cmath>
#include <cstring>

#include "cpu/scratch.h"

namespace predictor::cpu {
namespace {

using namespace program;

// [rows][cos, sin][head_dim / 2]
std::vector<float> RopeRotations(const Attention& attention) {
  const int half = attention.head_dim / 2;
  std::vector<float> rotations(static_cast<size_t>(attention.plan.row_count) * attention.head_dim);
  for (int r = 0; r < attention.plan.row_count; ++r) {
    float* row = rotations.data() + static_cast<size_t>(r) * attention.head_dim;
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(attention.plan.rows[r].position) * attention.frequencies[i];
      row[i] = std::cos(angle);
      row[half + i] = std::sin(angle);
    }
  }
  return rotations;
}

// A product or attention takes thousands of times the work of the other instructions, so those are plain
// loops, the same for every instruction set.
class Interpreter {
 public:
  Interpreter(const Program& program, const Kernels& kernels, Team& team)
      : program_(program), kernels_(kernels), team_(team) {}

  void Run(const Input&, const Instruction&) {}

  void Run(const Embed& own, const Instruction& out) {
    kernels_.embed({own.tokens, out.rows, out.width, own.table, out.data}, team_);
  }

  void Run(const Take& own, const Instruction& out) {
    if (out.data == program_[own.x].data) return;
    for (int r = 0; r < out.rows; ++r)
      std::copy_n(RowOf(program_[own.x], own.rows[r]), out.width, RowOf(out, r));
  }

  void Run(const Linear& own, const Instruction& out) {
    const Instruction& x = program_[own.x];
    const auto finish = own.is_swiglu      ? LinearJob::kSwiGlu
                        : own.add == kNone ? LinearJob::kStore
                                           : LinearJob::kAdd;
    LinearJob job{x.data, x.rows, x.width, own.norm, own.weight, finish, out.data, out.width, own.bias};
    if (own.add != kNone && program_[own.add].data != out.data)
      std::copy_n(program_[own.add].data, out.Size(), out.data);
    if (own.adapter.IsPresent()) job.addend = Adapt(x, own);
    kernels_.linear(job, team_);
  }

  void Run(const Norm& own, const Instruction& out) {
    for (size_t start = 0; start < out.Size(); start += own.size) {
      const float *x = program_[own.x].data + start, *weight = own.norm.weight + start % out.width;
      float squares = 0;
      for (int i = 0; i < own.size; ++i) squares += x[i] * x[i];
      const float factor = 1 / std::sqrt(squares / own.size + own.norm.epsilon);
      for (int i = 0; i < own.size; ++i) out.data[start + i] = x[i] * factor * weight[i];
    }
  }

  void Run(const Elementwise& own, const Instruction& out) {
    for (int r = 0; r < out.rows; ++r) {
      const float *x = RowOf(program_[own.x], r),
                  *y = own.y == kNone ? own.vector : RowOf(program_[own.y], r);
      float* to = RowOf(out, r);
      if (own.operation == Elementwise::kAdd) {
        for (int i = 0; i < out.width; ++i) to[i] = x[i] + y[i];
      } else {
        for (int i = 0; i < out.width; ++i) to[i] = x[i] * y[i];
      }
    }
  }

  void Run(const Join& own, const Instruction& out) {
    for (int r = 0; r < out.rows; ++r) {
      float* to = RowOf(out, r);
      for (Value part : own.parts) to = std::copy_n(RowOf(program_[part], r), program_[part].width, to);
    }
  }

  void Run(const Attention& own, const Instruction& out) {
    if (!rotated_ || !rotated_->IsLike(own)) rotations_ = RopeRotations(*(rotated_ = &own));
    kernels_.attention({program_[own.qkv].data, rotations_.data(), own.plan, own.cache, own.layer, own.heads,
                        own.head_dim, out.data, own.variant},
                       team_);
  }

 private:
  static float* RowOf(const Instruction& value, size_t row) { return value.data + row * value.width; }

  // up (down x), as [rows][the base's padded outputs].
  const float* Adapt(const Instruction& x, const Linear& own) {
    const int rank = own.adapter.PaddedRank(), outputs = own.adapter.PaddedOutputs();
    static thread_local Scratch scratch;
    float* narrow = scratch.Get<float>(static_cast<size_t>(x.rows) * (rank + outputs));
    float* wide = narrow + static_cast<size_t>(x.rows) * rank;
    kernels_.linear({x.data, x.rows, x.width, own.norm, own.adapter.down, LinearJob::kStore, narrow, rank},
                    team_);
    kernels_.linear({narrow, x.rows, rank, {}, own.adapter.up, LinearJob::kStore, wide, outputs}, team_);
    return wide;
  }

  const Program& program_;
  const Kernels& kernels_;
  Team& team_;
  const Attention* rotated_ = nullptr;  // what `rotations_` is for
  std::vector<float> rotations_;
};

}  // namespace

void Run(Program& program, const Kernels& kernels, Team& team) {
  const Buffers buffers = PlanBuffers(program, [](Value) { return true; });
  static thread_local std::vector<Scratch> scratch;
  scratch.resize(std::max(scratch.size(), buffers.sizes.size()));
  std::vector<float*> memory;
  for (size_t size : buffers.sizes) memory.push_back(scratch[memory.size()].Get<float>(size));
  Place(program, buffers, memory);
  Interpreter interpreter(program, kernels, team);
  for (const Instruction& own : program)
    if (own.rows) std::visit([&](const auto& operation) { interpreter.Run(operation, own); }, own.operation);
}

}  // namespace predictor::cpu
