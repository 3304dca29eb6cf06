// Ops on one packed matrix. predictor/ops/interface.py says what each computes.
#include <cstring>

#include "bindings/matrix_checks.h"
#include "bindings/on_cpu.h"
#include "cpu/decoder.h"

namespace predictor::bindings {
namespace {

void Pack(Tensor& packed, const Tensor& source, int inputs, int first_row, int isa, int threads) {
  const auto job = AsPackJob<cpu::PackJob>(packed, source, inputs, first_row);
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
                           const paddle::optional<Tensor>& residual,
                           const paddle::optional<Tensor>& adapter_down,
                           const paddle::optional<Tensor>& adapter_up, int outputs, float epsilon, bool gated,
                           int isa, int threads) {
  auto job = AsLinearJob<cpu::LinearJob>(x, packed, norm, residual, adapter_down, adapter_up, outputs,
                                         epsilon, gated);
  Tensor out = Empty({job.rows, outputs});
  job.out = out.data<float>();
  job.finish = gated ? cpu::LinearJob::kGated : residual ? cpu::LinearJob::kAdd : cpu::LinearJob::kStore;
  if (residual) std::memcpy(job.out, residual->data<float>(), out.numel() * sizeof(float));
  Cpu cpu = Cpu::Take(isa, threads);
  cpu::AdaptedLinear(job, cpu.kernels, cpu.team);
  return {out};
}

}  // namespace
}  // namespace predictor::bindings

PD_BUILD_OP(predictor_pack)
    .Inputs({"packed", "source"})
    .Outputs({"filled"})
    .Attrs({"inputs: int", "first_row: int", "isa: int", "threads: int"})
    .SetInplaceMap({{"packed", "filled"}})
    .SetKernelFn(GUARDED_KERNEL(Pack));

PD_BUILD_OP(predictor_embed)
    .Inputs({"tokens", "packed"})
    .Outputs({"out"})
    .Attrs({"outputs: int", "inputs: int", "isa: int", "threads: int"})
    .SetKernelFn(GUARDED_KERNEL(Embed));

PD_BUILD_OP(predictor_linear)
    .Inputs({"x", "packed", paddle::Optional("norm"), paddle::Optional("residual"),
             paddle::Optional("adapter_down"), paddle::Optional("adapter_up")})
    .Outputs({"out"})
    .Attrs({"outputs: int", "epsilon: float", "gated: bool", "isa: int", "threads: int"})
    .SetKernelFn(GUARDED_KERNEL(Linear));
