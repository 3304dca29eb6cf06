// Runs a program. A result that only the next instruction reads is never stored in float32:
//   - attention adds up the parts of the product before it;
//   - attention and a gate write the next product's activations.
// And the norm before a product is where the last product's parts are added to the residual.
#include <utility>

#include "cuda/attention.h"
#include "cuda/experts.h"
#include "cuda/kernels.h"
#include "cuda/linear.h"
#include "cuda/recurrent.h"
#include "cuda/rows.h"

namespace predictor::cuda {
namespace {

using program::Instruction;
using program::kNone;
using program::Program;
using program::Value;

// The instruction after this one, if it is of this kind.
template <typename T>
const T* Next(const Program& program, Value value) {
  return value + 1 < static_cast<Value>(program.size()) ? program[value + 1].As<T>() : nullptr;
}

bool FeedsAttention(const Program& program, Value value) {
  const auto* own = program[value].As<program::Linear>();
  const auto* next = Next<program::Attention>(program, value);
  return own && !own->gate && own->add == kNone && next && next->qkv == value && program[value].readers == 1;
}

bool FeedsProduct(const Program& program, Value value) {
  const auto* own = program[value].As<program::Linear>();
  const auto* next = Next<program::Linear>(program, value);
  return (program[value].As<program::Attention>() || (own && own->gate)) && next && next->x == value &&
         !next->norm.weight && !next->gate && program[value].readers == 1;
}

const Recurrence* RecurrenceOf(const Instruction& own) {
  if (const auto* convolution = own.As<program::Convolution>()) return &convolution->recurrence;
  const auto* delta = own.As<program::DeltaRule>();
  return delta ? &delta->recurrence : nullptr;
}

class Interpreter {
 public:
  Interpreter(const Program& program, Device& device) : program_(program), device_(device) {}

  void RunAll() {
    // Here, and not at the first recurrent layer, where it would end the chain of overlapped kernels.
    const auto recurrent = std::find_if(program_.begin(), program_.end(), RecurrenceOf);
    if (recurrent != program_.end()) Begin(*RecurrenceOf(*recurrent));
    for (value_ = 0; value_ < static_cast<Value>(program_.size()); ++value_) {
      const Instruction& own = program_[value_];
      if (own.rows) std::visit([&](const auto& operation) { Run(operation, own); }, own.operation);
    }
  }

 private:
  void Run(const program::Input&, const Instruction&) {}

  void Run(const program::Embed& own, const Instruction& out) {
    Embed({own.tokens, out.rows, out.width, own.table, out.data}, device_);
  }

  void Run(const program::Take& own, const Instruction& out) {
    if (out.data == program_[own.x].data) return;
    CopyRows({program_[own.x].data, own.rows, out.rows, out.width, out.data, out.width}, device_);
  }

  void Run(const program::Linear& own, const Instruction& out) {
    // Here, and not at the attention itself, where it would end the chain of overlapped kernels.
    if (const auto* attention = Next<program::Attention>(program_, value_)) Begin(*attention);
    const Activations inner = own.gate ? Destination() : Activations{};
    const Activations x = InputsOf(own, FeedsProduct(program_, value_) ? inner : Activations{});
    if (own.gate) return ProjectGated(x, {out.rows}, own.weight, own.adapter, *own.gate, inner, device_);
    const auto* next = Next<program::Linear>(program_, value_);
    const bool feeds_attention = FeedsAttention(program_, value_);
    const bool feeds_norm = next && next->x == value_ && !own.bias;
    if (!feeds_attention && own.add == kNone && !own.adapter.IsPresent() && PartsFor(own.weight) == 1 &&
        out.width % 2 == 0) {
      Multiply({own.weight, x, {out.rows}, 1, out.data, out.width}, device_);
    } else {
      parts_ = Project(x, {out.rows}, own.weight, own.adapter, device_);
      residual_ = own.add == kNone ? nullptr : program_[own.add].data;
      if (feeds_attention || feeds_norm) return;
      Norm({out.rows, out.width, residual_, std::exchange(parts_, {}), out.data, {}, {}, {}}, device_);
    }
    if (own.bias)
      Elementwise({Function::kAdd, out.data, own.bias, 0, out.rows, out.width, out.data}, device_);
  }

  void Run(const program::Norm& own, const Instruction& out) {
    NormRuns({program_[own.x].data, own.norm, out.rows, out.width, out.data}, device_);
  }

  void Run(const program::Elementwise& own, const Instruction& out) {
    const bool is_vector = own.y == kNone;
    Elementwise({own.function, program_[own.x].data, is_vector ? own.vector : program_[own.y].data,
                 is_vector ? 0 : out.width, out.rows, out.width, out.data},
                device_);
  }

  void Run(const program::Permute& own, const Instruction& out) {
    Permute({program_[own.x].data, own.columns, out.rows, program_[own.x].width, out.width, out.data},
            device_);
  }

  void Run(const program::Experts& own, const Instruction& out) {
    const Instruction& x = program_[own.x];
    RunExperts(own,
               {x.data, program_[own.logits].data, own.add == kNone ? nullptr : program_[own.add].data,
                out.rows, x.width, out.width, out.data},
               device_);
  }

  void Run(const program::Join& own, const Instruction& out) {
    float* to = out.data;
    for (Value part : own.parts) {
      CopyRows({program_[part].data, nullptr, out.rows, program_[part].width, to, out.width}, device_);
      to += program_[part].width;
    }
  }

  void Run(const program::Attention& own, const Instruction&) {
    const AttentionPass& pass = Begin(own);
    const Instruction& qkv = program_[own.qkv];
    const bool is_fed = FeedsAttention(program_, own.qkv);
    Attend(pass, own.layer, is_fed ? std::exchange(parts_, {}) : Parts{qkv.data, 1, qkv.width, 0},
           is_fed ? qkv.As<program::Linear>()->bias : nullptr, own.variant, Destination(), device_);
  }

  void Run(const program::Convolution& own, const Instruction& out) {
    Convolve({program_[own.x].data, own.layer, own.recurrence, Begin(own.recurrence), out.data}, device_);
  }

  void Run(const program::DeltaRule& own, const Instruction& out) {
    RunDeltaRule({program_[own.qkv].data, program_[own.beta_alpha].data, own.layer, own.recurrence,
                  Begin(own.recurrence), out.data},
                 device_);
  }

  void Run(const program::Top& own, const Instruction& out) {
    const Instruction& x = program_[own.x];
    Top({x.data, own.tokens, out.rows, x.width, out.width / 2, out.data}, device_);
  }

  void Run(const program::Lookup& own, const Instruction& out) {
    const Instruction& x = program_[own.x];
    Embed({nullptr, out.rows, out.width, own.table, out.data, x.data, x.width, own.table_rows}, device_);
  }

  // For the result of attention or a gate.
  Activations Destination() {
    const Instruction& out = program_[value_];
    if (!FeedsProduct(program_, value_)) return PlainRows(out.data, out.width);
    const Matrix& next = Next<program::Linear>(program_, value_)->weight;
    return inner_ = InputsFor(next, {out.rows}, out.width, Scratch::kInner, device_);
  }

  Activations InputsOf(const program::Linear& own, const Activations& cleared) {
    if (FeedsProduct(program_, own.x)) return inner_;
    const Instruction& x = program_[own.x];
    const Activations normed = InputsFor(own.weight, {x.rows}, x.width, Scratch::kNormed, device_);
    if (parts_.data) {
      Norm({x.rows, x.width, residual_, std::exchange(parts_, {}), x.data, own.norm, normed, cleared},
           device_);
    } else {
      Norm({x.rows, x.width, x.data, {}, nullptr, own.norm, normed, cleared}, device_);
    }
    return normed;
  }

  // Stages the plan and RoPE's rotations, for this layer and all like it.
  const AttentionPass& Begin(const program::Attention& own) {
    for (int copy = 0; copy < Device::kCopies; ++copy)
      if (begun_[copy] && begun_[copy]->IsLike(own)) return passes_[copy];
    const int copy = begins_++ % Device::kCopies;
    std::vector<int> windows;
    for (const Instruction& other : program_)
      if (const auto* like = other.As<program::Attention>(); like && like->IsLike(own))
        windows.push_back(like->variant.window);
    begun_[copy] = &own;
    return passes_[copy] = BeginAttention(own, windows, copy, device_);
  }

  // Stages the steps, for all layers that take them.
  const StagedSteps& Begin(const Recurrence& own) {
    if (begun_steps_ && begun_steps_->steps == own.steps && begun_steps_->step_count == own.step_count)
      return steps_;
    int taps = 0;
    for (const Instruction& other : program_)
      if (const auto* convolution = other.As<program::Convolution>())
        taps = std::max(taps, convolution->layer.taps);
    begun_steps_ = &own;
    return steps_ = StageSteps(own, taps, device_);
  }

  const Program& program_;
  Device& device_;
  Value value_ = 0;  // that is being run
  // What the last instruction has handed on: its result is `residual_` + `parts_`, or `inner_`.
  Parts parts_{};
  const float* residual_ = nullptr;
  Activations inner_{};
  const program::Attention* begun_[Device::kCopies] = {};  // what each of `passes_` is for
  AttentionPass passes_[Device::kCopies] = {};
  int begins_ = 0;
  const Recurrence* begun_steps_ = nullptr;  // what `steps_` is for
  StagedSteps steps_{};
};

}  // namespace

void Run(Program& program, Device& device) {
  const program::Buffers buffers = PlanBuffers(
      program, [&](Value value) { return !FeedsAttention(program, value) && !FeedsProduct(program, value); });
  constexpr int kAlignment = 64;
  size_t total = 0;
  for (size_t size : buffers.sizes) total += RoundUp(size, kAlignment);
  float* next = device.Get<float>(Scratch::kValues, total);
  std::vector<float*> memory;
  for (size_t size : buffers.sizes) memory.push_back(std::exchange(next, next + RoundUp(size, kAlignment)));
  Place(program, buffers, memory);
  Interpreter(program, device).RunAll();
}

}  // namespace predictor::cuda
