// The ops of the CUDA library. predictor/ops/interface.py says what each computes.
#include <mutex>

#include "bindings/cuda_place.h"
#include "bindings/guard.h"
#include "bindings/pack_checks.h"
#include "bindings/program_checks.h"
#include "bindings/sample_checks.h"
#include "cuda/kernels.h"
#include "cuda/strips.h"

namespace predictor::bindings {

phi::Place DevicePlace() { return FirstGpu(); }

Padding PaddingOf(Format format) {
  return {cuda::kTileOutputs, cuda::UnitSteps(format) * cuda::kStepInputs, cuda::StripBytes(format)};
}

namespace {

// The device, held for one op, on the stream that Paddle orders the tensors' memory by.
struct Gpu {
  std::unique_lock<std::mutex> lock;
  cuda::Device& device;

  static Gpu Take(const Tensor& on_gpu) {
    static std::mutex mutex;
    static cuda::Device device;
    Gpu gpu{std::unique_lock<std::mutex>(mutex), device};
    cuda::Check(cudaSetDevice(0), "choosing the GPU");
    device.UseStream(StreamOf(on_gpu));
    return gpu;
  }
};

Tensor EmptyOnHost(std::vector<int64_t> shape, DataType type) {
  return paddle::experimental::empty(shape, type, phi::CPUPlace());
}

void Pack(Tensor& packed, const Tensor& source, int format, int inputs, int first_row) {
  const auto job = AsPackJob<cuda::PackJob>(packed, source, format, inputs, first_row);
  cuda::Pack(job, Gpu::Take(packed).device);
}

std::vector<Tensor> Run(const std::vector<Tensor>& operands, const std::vector<int>& indices) {
  std::vector<Tensor> outputs;
  program::Program program = ProgramReader(operands, indices).Read(outputs);
  cuda::Run(program, Gpu::Take(outputs[0]).device);
  return outputs;
}

void MoveSlots(Tensor& storage, const Tensor& moves) {
  const Cache cache = AsCache(storage);
  const Move* checked = AsMoves(moves, cache);
  cuda::MoveSlots({cache, checked, Size(moves, 0)}, Gpu::Take(storage).device);
}

std::vector<Tensor> Sample(const Tensor& logits, const Tensor& settings, const Tensor& tokens,
                           const Tensor& biases, const Tensor& masks, int top_count, int asked_width) {
  auto job = AsSampleJob<cuda::SampleJob>(logits, settings, tokens, biases, masks, top_count, asked_width);
  Tensor out = EmptyOnHost({job.rows, job.Width(), sizeof(Entry) / sizeof(double)}, DataType::FLOAT64);
  job.token_count = Size(tokens, 0);
  job.bias_count = Size(biases, 0);
  job.out = reinterpret_cast<Entry*>(out.data<double>());
  cuda::Sample(job, Gpu::Take(logits).device);
  return {out};
}

std::vector<Tensor> ReadMemory(const Tensor& buffer) {
  const uint32_t* words = Data<uint32_t>(buffer, "buffer", DataType::INT32, {kAnySize, 64});
  Tensor out = EmptyOnHost({1}, DataType::INT32);
  *out.data<int32_t>() = cuda::ReadMemory(words, buffer.numel(), Gpu::Take(buffer).device);
  return {out};
}

}  // namespace
}  // namespace predictor::bindings

#define OP_NAME(name) predictor_cuda_##name
#define DEVICE_ATTRIBUTES
#include "bindings/declarations.h"

// Sets the first GPU's free bytes and returns null, or returns why that failed.
extern "C" __attribute__((visibility("default"))) const char* predictor_cuda_free_memory(size_t* free) {
  size_t total;
  cudaError_t error = cudaSetDevice(0);
  if (error == cudaSuccess) error = cudaMemGetInfo(free, &total);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
