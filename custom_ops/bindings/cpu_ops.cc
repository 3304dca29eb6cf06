// The ops of the CPU library. predictor/ops/interface.py says what each computes.
#include "bindings/guard.h"
#include "bindings/pack_checks.h"
#include "bindings/program_checks.h"
#include "bindings/sample_checks.h"
#include "cpu/move_slots.h"
#include "cpu/program.h"

namespace predictor::bindings {

phi::Place DevicePlace() { return phi::CPUPlace(); }

Padding PaddingOf(Format format) { return {kPanel, kGroup, GroupBytes(format)}; }

namespace {

constexpr int kMostThreads = 1024;

// Where an op runs: `isa` counts the instruction sets that this CPU supports, from the plainest.
struct Cpu {
  const cpu::Kernels& kernels;
  cpu::Team team;

  static Cpu Take(int isa, int threads) {
    const auto& supported = cpu::SupportedKernels();
    Require(isa >= 0 && isa < static_cast<int>(supported.size()), "isa", "is not supported by this CPU");
    Require(threads >= 1 && threads <= kMostThreads, "threads", "is out of range");
    return {*supported[isa], cpu::Team(threads)};
  }
};

void Pack(Tensor& packed, const Tensor& source, int format, int inputs, int first_row, int isa, int threads) {
  const auto job = AsPackJob<cpu::PackJob>(packed, source, format, inputs, first_row);
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.pack(job, cpu.team);
}

std::vector<Tensor> Run(const std::vector<Tensor>& operands, const std::vector<int>& indices, int isa,
                        int threads) {
  std::vector<Tensor> outputs;
  program::Program program = ProgramReader(operands, indices).Read(outputs);
  Cpu cpu = Cpu::Take(isa, threads);
  cpu::Run(program, cpu.kernels, cpu.team);
  return outputs;
}

void MoveSlots(Tensor& storage, const Tensor& moves, int isa, int threads) {
  const Cache cache = AsCache(storage);
  const Move* checked = AsMoves(moves, cache);
  Cpu cpu = Cpu::Take(isa, threads);
  cpu::MoveSlots(cache, checked, Size(moves, 0), cpu.team);
}

std::vector<Tensor> Sample(const Tensor& logits, const Tensor& settings, const Tensor& tokens,
                           const Tensor& biases, const Tensor& masks, int top_count, int asked_width, int isa,
                           int threads) {
  auto job = AsSampleJob<cpu::SampleJob>(logits, settings, tokens, biases, masks, top_count, asked_width);
  Tensor out = Empty({job.rows, job.Width(), sizeof(Entry) / sizeof(double)}, DataType::FLOAT64);
  job.out = reinterpret_cast<Entry*>(out.data<double>());
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.sample(job, cpu.team);
  return {out};
}

std::vector<Tensor> ReadMemory(const Tensor& buffer, int isa, int threads) {
  const uint8_t* data = Data<uint8_t>(buffer, "buffer", DataType::INT32, {kAnySize, 64});
  Tensor out = Empty({1}, DataType::INT32);
  Cpu cpu = Cpu::Take(isa, threads);
  *out.data<int32_t>() = cpu.kernels.read_memory(data, buffer.numel() * sizeof(int32_t), cpu.team);
  return {out};
}

}  // namespace
}  // namespace predictor::bindings

#define OP_NAME(name) predictor_##name
#define DEVICE_ATTRIBUTES "isa: int", "threads: int"
#include "bindings/declarations.h"

// The name of supported instruction set `isa`, or null past the last one.
extern "C" __attribute__((visibility("default"))) const char* predictor_instruction_set(int isa) {
  const auto& supported = predictor::cpu::SupportedKernels();
  return isa >= 0 && isa < static_cast<int>(supported.size()) ? supported[isa]->name : nullptr;
}
