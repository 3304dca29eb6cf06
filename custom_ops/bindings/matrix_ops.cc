// Ops on one packed matrix. predictor/ops/interface.py says what each computes.
#include <cstring>

#include "bindings/on_cpu.h"

namespace predictor::bindings {
namespace {

void Pack(Tensor& packed, const Tensor& source, int first_row, int isa, int threads) {
  const void* data = Data<void>(source, "source", source.dtype(), {kAnySize, kAnySize});
  const int rows = Size(source, 0), inputs = Size(source, 1);
  const Matrix weight = AsMatrix(packed, "packed", kAnySize, inputs);
  Require(first_row >= 0 && first_row % kPanel == 0, "first_row", "must start a panel");
  Require(first_row / kPanel + CeilDiv(rows, kPanel) <= weight.panels, "source", "has too many rows");
  const cpu::PackJob job{data, FloatFormat(source, "source"), rows, inputs, weight, first_row / kPanel};
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.pack(job, cpu.team);
}

std::vector<Tensor> Embed(const Tensor& tokens, const Tensor& packed, int outputs, int inputs, int isa,
                          int threads) {
  const Matrix weight = AsMatrix(packed, "packed", outputs, inputs);
  const int32_t* ids = Indices(tokens, "tokens", {kAnySize}, outputs);
  Tensor out = Empty({Size(tokens, 0), inputs});
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.embed({ids, Size(tokens, 0), inputs, weight, out.data<float>()}, cpu.team);
  return {out};
}

std::vector<Tensor> Linear(const Tensor& x, const Tensor& packed, const paddle::optional<Tensor>& norm,
                           const paddle::optional<Tensor>& residual, int outputs, float epsilon, bool gated,
                           int isa, int threads) {
  const float* values = Floats(x, "x", {kAnySize, kAnySize});
  const int rows = Size(x, 0), inputs = Size(x, 1);
  Require(outputs > 0, "outputs", "must be above 0");
  Require(!(gated && residual), "residual", "does not go with a gate");
  const Matrix weight =
      AsMatrix(packed, "packed", gated ? 2 * static_cast<int64_t>(outputs) : outputs, inputs);
  const float* gains = norm ? Floats(*norm, "norm", {inputs}) : nullptr;
  Tensor out = Empty({rows, outputs});
  auto finish = gated ? cpu::LinearJob::kGated : cpu::LinearJob::kStore;
  if (residual) {
    std::memcpy(out.data<float>(), Floats(*residual, "residual", {rows, outputs}),
                out.numel() * sizeof(float));
    finish = cpu::LinearJob::kAdd;
  }
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.linear({values, rows, inputs, gains, epsilon, weight, finish, out.data<float>(), outputs},
                     cpu.team);
  return {out};
}

}  // namespace
}  // namespace predictor::bindings

PD_BUILD_OP(predictor_pack)
    .Inputs({"packed", "source"})
    .Outputs({"filled"})
    .Attrs({"first_row: int", "isa: int", "threads: int"})
    .SetInplaceMap({{"packed", "filled"}})
    .SetKernelFn(PD_KERNEL(predictor::bindings::Pack));

PD_BUILD_OP(predictor_embed)
    .Inputs({"tokens", "packed"})
    .Outputs({"out"})
    .Attrs({"outputs: int", "inputs: int", "isa: int", "threads: int"})
    .SetKernelFn(PD_KERNEL(predictor::bindings::Embed));

PD_BUILD_OP(predictor_linear)
    .Inputs({"x", "packed", paddle::Optional("norm"), paddle::Optional("residual")})
    .Outputs({"out"})
    .Attrs({"outputs: int", "epsilon: float", "gated: bool", "isa: int", "threads: int"})
    .SetKernelFn(PD_KERNEL(predictor::bindings::Linear));
