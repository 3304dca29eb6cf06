// What the library tells about the machine that it runs on.
#include "bindings/on_cpu.h"

namespace predictor::bindings {

phi::Place DevicePlace() { return phi::CPUPlace(); }

Padding PaddingOf(Format format) { return {kPanel, kGroup, BlockBytes(format)}; }

namespace {

std::vector<Tensor> ReadMemory(const Tensor& buffer, int isa, int threads) {
  const uint8_t* data = Data<uint8_t>(buffer, "buffer", DataType::INT32, {kAnySize, 64});
  Tensor out = Empty({1}, DataType::INT32);
  Cpu cpu = Cpu::Take(isa, threads);
  *out.data<int32_t>() = cpu.kernels.read_memory(data, buffer.numel() * sizeof(int32_t), cpu.team);
  return {out};
}

}  // namespace
}  // namespace predictor::bindings

PD_BUILD_OP(predictor_read_memory)
    .Inputs({"buffer"})
    .Outputs({"checksum"})
    .Attrs({"isa: int", "threads: int"})
    .SetKernelFn(GUARDED_KERNEL(ReadMemory));

// The name of supported instruction set `isa`, or null past the last one.
extern "C" __attribute__((visibility("default"))) const char* predictor_instruction_set(int isa) {
  const auto& supported = predictor::cpu::SupportedKernels();
  return isa >= 0 && isa < static_cast<int>(supported.size()) ? supported[isa]->name : nullptr;
}
