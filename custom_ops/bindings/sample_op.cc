// The op that works across the vocabulary. predictor/ops/interface.py says what it computes.
#include "bindings/on_cpu.h"
#include "bindings/sample_checks.h"

namespace predictor::bindings {
namespace {

std::vector<Tensor> Sample(const Tensor& logits, const Tensor& settings, const Tensor& tokens,
                           const Tensor& biases, int top_count, int asked_width, int isa, int threads) {
  auto job = AsSampleJob<cpu::SampleJob>(logits, settings, tokens, biases, top_count, asked_width);
  Tensor out = Empty({job.rows, job.Width(), sizeof(Entry) / sizeof(double)}, DataType::FLOAT64);
  job.out = reinterpret_cast<Entry*>(out.data<double>());
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.sample(job, cpu.team);
  return {out};
}

}  // namespace
}  // namespace predictor::bindings

PD_BUILD_OP(predictor_sample)
    .Inputs({"logits", "settings", "tokens", "biases"})
    .Outputs({"summary"})
    .Attrs({"top_count: int", "asked_width: int", "isa: int", "threads: int"})
    .SetKernelFn(GUARDED_KERNEL(Sample));
