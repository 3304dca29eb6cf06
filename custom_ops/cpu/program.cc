#include "cpu/program.h"

#include <cmath>
#include <cstring>

#include "cpu/routes.h"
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
      const float angle = attention.rope.Angle(attention.plan.rows[r].position, i);
      const float magnitude = attention.rope.Magnitude(i);
      row[i] = std::cos(angle) * magnitude;
      row[half + i] = std::sin(angle) * magnitude;
    }
  }
  return rotations;
}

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
    const bool adds = own.add != kNone;
    if (adds && program_[own.add].data != out.data) std::copy_n(program_[own.add].data, out.Size(), out.data);
    Multiply({x.data, x.rows, x.width, own.norm, own.weight, out.data, out.width, own.gate, adds, own.bias},
             own.adapter);
  }

  void Run(const Experts& own, const Instruction& out) {
    const Routes routes(program_[own.logits].data, out.rows, own.router);
    const int pairs = static_cast<int>(routes.sources.size());
    static thread_local Scratch scratch;
    float* inner = scratch.Get<float>(static_cast<size_t>(pairs) * (own.inner + out.width));
    float* results = inner + static_cast<size_t>(pairs) * own.inner;
    LinearJob up{
        program_[own.x].data, pairs, program_[own.x].width, {}, own.gate_up, inner, own.inner, own.gate};
    LinearJob down{inner, pairs, own.inner, {}, own.down, results, out.width};
    up.sources = routes.sources.data();
    up.runs = down.runs = routes.runs.data();
    up.run_count = down.run_count = static_cast<int>(routes.runs.size());
    Multiply(up, own.gate_up_adapter);
    Multiply(down, own.down_adapter);
    kernels_.mix({results, own.add == kNone ? nullptr : program_[own.add].data, routes.places.data(),
                  routes.weights.data(), out.rows, own.router.chosen, out.width, out.data},
                 team_);
  }

  void Run(const Norm& own, const Instruction& out) {
    kernels_.norm({program_[own.x].data, own.norm, out.rows, out.width, out.data}, team_);
  }

  void Run(const Elementwise& own, const Instruction& out) {
    const bool has_y = own.y != kNone;
    kernels_.elementwise({own.function, program_[own.x].data, has_y ? program_[own.y].data : own.vector,
                          has_y ? out.width : 0, out.rows, out.width, out.data},
                         team_);
  }

  // A slice is one run of neighbours, so columns are copied by runs.
  void Run(const Permute& own, const Instruction& out) {
    const Instruction& x = program_[own.x];
    struct Neighbours {
      int first, count;
    };
    std::vector<Neighbours> runs;
    for (int i = 0, next = -1; i < out.width; ++i, ++next) {
      if (own.columns[i] != static_cast<float>(next) || next == x.width || !i)
        runs.push_back({next = ColumnOf(own.columns[i], x.width), 0});
      ++runs.back().count;
    }
    constexpr int kTaskRows = 16;
    team_.ForEach(CeilDiv(out.rows, kTaskRows), [&](int task) {
      for (int r = task * kTaskRows; r < std::min(out.rows, (task + 1) * kTaskRows); ++r) {
        float* to = RowOf(out, r);
        for (const auto [first, count] : runs) {
          if (count == 1)
            *to++ = RowOf(x, r)[first];
          else
            to = std::copy_n(RowOf(x, r) + first, count, to);
        }
      }
    });
  }

  void Run(const Join& own, const Instruction& out) {
    for (int r = 0; r < out.rows; ++r) {
      float* to = RowOf(out, r);
      for (Value part : own.parts) to = std::copy_n(RowOf(program_[part], r), program_[part].width, to);
    }
  }

  void Run(const Attention& own, const Instruction& out) {
    kernels_.attention({program_[own.qkv].data, RotationsOf(own), own.plan, own.cache, own.layer, own.heads,
                        own.head_dim, out.data, own.variant},
                       team_);
  }

  void Run(const Convolution& own, const Instruction& out) {
    kernels_.convolution({program_[own.x].data, own.layer, own.recurrence, out.data}, team_);
  }

  void Run(const DeltaRule& own, const Instruction& out) {
    kernels_.delta_rule(
        {program_[own.qkv].data, program_[own.beta_alpha].data, own.layer, own.recurrence, out.data}, team_);
  }

  void Run(const Top& own, const Instruction& out) {
    const Instruction& x = program_[own.x];
    kernels_.top({x.data, own.tokens, out.rows, x.width, out.width / 2, out.data}, team_);
  }

  void Run(const Lookup& own, const Instruction& out) {
    std::vector<int32_t> tokens(out.rows);
    for (int r = 0; r < out.rows; ++r) tokens[r] = ColumnOf(*RowOf(program_[own.x], r), own.table_rows);
    Run(Embed{own.table, tokens.data()}, out);
  }

 private:
  static float* RowOf(const Instruction& value, size_t row) { return value.data + row * value.width; }

  // An adapter's up (down x) is the job's addend.
  void Multiply(LinearJob job, const LowRank& adapter) {
    if (adapter.IsPresent()) {
      const int rank = adapter.PaddedRank(), outputs = adapter.PaddedOutputs();
      static thread_local Scratch scratch;
      float* narrow = scratch.Get<float>(static_cast<size_t>(job.rows) * (rank + outputs));
      float* wide = narrow + static_cast<size_t>(job.rows) * rank;
      LinearJob down{job.x, job.rows, job.inputs, job.norm, adapter.down, narrow, rank};
      LinearJob up{narrow, job.rows, rank, {}, adapter.up, wide, outputs};
      down.sources = job.sources;
      down.runs = up.runs = job.runs;
      down.run_count = up.run_count = job.run_count;
      kernels_.Linear(down, team_);
      kernels_.Linear(up, team_);
      job.addend = wide;
    }
    kernels_.Linear(job, team_);
  }

  const float* RotationsOf(const Attention& own) {
    for (const auto& [first, rotations] : rotations_)
      if (first->RotatesLike(own)) return rotations.data();
    return rotations_.emplace_back(&own, RopeRotations(own)).second.data();
  }

  const Program& program_;
  const Kernels& kernels_;
  Team& team_;
  std::vector<std::pair<const Attention*, std::vector<float>>> rotations_;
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
