// The ops of the CUDA library. predictor/ops/interface.py says what each computes.
#include <mutex>

#include "bindings/cache_checks.h"
#include "bindings/cuda_place.h"
#include "bindings/guard.h"
#include "bindings/matrix_checks.h"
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

void Pack(Tensor& packed, const Tensor& source, int inputs, int first_row) {
  const auto job = AsPackJob<cuda::PackJob>(packed, source, inputs, first_row);
  cuda::Pack(job, Gpu::Take(packed).device);
}

std::vector<Tensor> Embed(const Tensor& tokens, const Tensor& packed, int outputs, int inputs) {
  const Matrix weight = AsMatrix(packed, "packed", outputs, inputs);
  const int32_t* ids = Indices(tokens, "tokens", {kAnySize}, outputs);
  Tensor out = Empty({Size(tokens, 0), inputs});
  cuda::Embed({ids, Size(tokens, 0), inputs, weight, out.data<float>()}, Gpu::Take(packed).device);
  return {out};
}

std::vector<Tensor> TakeRows(const Tensor& x, const Tensor& rows) {
  const float* values = Floats(x, "x", {kAnySize, kAnySize});
  const int32_t* indices = Indices(rows, "rows", {kAnySize}, Size(x, 0));
  Tensor out = Empty({Size(rows, 0), Size(x, 1)});
  cuda::TakeRows({values, indices, Size(rows, 0), Size(x, 1), out.data<float>()}, Gpu::Take(x).device);
  return {out};
}

std::vector<Tensor> Linear(const Tensor& x, const Tensor& packed, const paddle::optional<Tensor>& norm,
                           const paddle::optional<Tensor>& residual,
                           const paddle::optional<Tensor>& adapter_down,
                           const paddle::optional<Tensor>& adapter_up, int outputs, float epsilon,
                           bool gated) {
  auto job = AsLinearJob<cuda::LinearJob>(x, packed, norm, residual, adapter_down, adapter_up, outputs,
                                          epsilon, gated);
  Tensor out = Empty({job.rows, outputs});
  job.out = out.data<float>();
  job.residual = residual ? residual->data<float>() : nullptr;
  job.gated = gated;
  cuda::Linear(job, Gpu::Take(x).device);
  return {out};
}

std::vector<Tensor> Attention(const Tensor& qkv, const Tensor& frequencies, const Tensor& rows,
                              const Tensor& tables, const Tensor& extras, Tensor& storage, int layer,
                              int heads, int window) {
  const Cache cache = AsCache(storage);
  const int head_dim = HeadSize(frequencies, heads, cache);
  const float* values = Floats(qkv, "qkv", {kAnySize, (heads + 2 * cache.kv_heads) * head_dim});
  const Plan plan = AsPlan(rows, tables, extras, cache, Size(qkv, 0));
  Require(layer >= 0 && layer < cache.layers, "layer", "is not in the cache");
  Tensor out = Empty({plan.row_count, heads * head_dim});
  cuda::Attention({values, frequencies.data<float>(), plan, cache, layer, heads, head_dim, AsWindow(window),
                   out.data<float>()},
                  Gpu::Take(qkv).device);
  return {out};
}

std::vector<Tensor> Layers(const Tensor& hidden, const std::vector<Tensor>& weights,
                           const Tensor& frequencies, const Tensor& rows, const Tensor& tables,
                           const Tensor& extras, Tensor& storage, int first_layer, int heads,
                           int intermediate_size, float epsilon, const std::vector<int>& parts,
                           const std::vector<int>& windows) {
  const float* input = Floats(hidden, "hidden", {kAnySize, kAnySize});
  const Cache cache = AsCache(storage);
  const int size = Size(hidden, 1), head_dim = HeadSize(frequencies, heads, cache);
  const Plan plan = AsPlan(rows, tables, extras, cache, Size(hidden, 0));
  auto layers = AsLayers(weights, parts, windows, cache, first_layer, size, intermediate_size, heads,
                         head_dim, epsilon);
  Tensor out = Empty({plan.row_count, size});
  cuda::RunLayers({input, out.data<float>(), size, intermediate_size, heads, head_dim, epsilon,
                   frequencies.data<float>(), std::move(layers), first_layer, plan, cache},
                  Gpu::Take(hidden).device);
  return {out};
}

void MoveSlots(Tensor& storage, const Tensor& moves) {
  const Cache cache = AsCache(storage);
  const int32_t* slots = Indices(moves, "moves", {kAnySize, 2}, cache.blocks * cache.BlockTokens());
  cuda::MoveSlots({cache, reinterpret_cast<const Move*>(slots), Size(moves, 0)}, Gpu::Take(storage).device);
}

std::vector<Tensor> Sample(const Tensor& logits, const Tensor& settings, const Tensor& tokens,
                           const Tensor& biases, int top_count, int asked_width) {
  auto job = AsSampleJob<cuda::SampleJob>(logits, settings, tokens, biases, top_count, asked_width);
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

PD_BUILD_OP(predictor_cuda_pack)
    .Inputs({"packed", "source"})
    .Outputs({"written"})
    .Attrs({"inputs: int", "first_row: int"})
    .SetInplaceMap({{"packed", "written"}})
    .SetKernelFn(GUARDED_KERNEL(Pack));

PD_BUILD_OP(predictor_cuda_embed)
    .Inputs({"tokens", "packed"})
    .Outputs({"out"})
    .Attrs({"outputs: int", "inputs: int"})
    .SetKernelFn(GUARDED_KERNEL(Embed));

PD_BUILD_OP(predictor_cuda_take_rows)
    .Inputs({"x", "rows"})
    .Outputs({"out"})
    .SetKernelFn(GUARDED_KERNEL(TakeRows));

PD_BUILD_OP(predictor_cuda_linear)
    .Inputs({"x", "packed", paddle::Optional("norm"), paddle::Optional("residual"),
             paddle::Optional("adapter_down"), paddle::Optional("adapter_up")})
    .Outputs({"out"})
    .Attrs({"outputs: int", "epsilon: float", "gated: bool"})
    .SetKernelFn(GUARDED_KERNEL(Linear));

PD_BUILD_OP(predictor_cuda_attention)
    .Inputs({"qkv", "frequencies", "rows", "tables", "extras", "cache"})
    .Outputs({"out", "written"})
    .Attrs({"layer: int", "heads: int", "window: int"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(GUARDED_KERNEL(Attention));

PD_BUILD_OP(predictor_cuda_layers)
    .Inputs({"hidden", paddle::Vec("weights"), "frequencies", "rows", "tables", "extras", "cache"})
    .Outputs({"out", "written"})
    .Attrs({"first_layer: int", "heads: int", "intermediate_size: int", "epsilon: float",
            "parts: std::vector<int>", "windows: std::vector<int>"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(GUARDED_KERNEL(Layers));

PD_BUILD_OP(predictor_cuda_move_slots)
    .Inputs({"cache", "moves"})
    .Outputs({"written"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(GUARDED_KERNEL(MoveSlots));

PD_BUILD_OP(predictor_cuda_sample)
    .Inputs({"logits", "settings", "tokens", "biases"})
    .Outputs({"summary"})
    .Attrs({"top_count: int", "asked_width: int"})
    .SetKernelFn(GUARDED_KERNEL(Sample));

PD_BUILD_OP(predictor_cuda_read_memory)
    .Inputs({"buffer"})
    .Outputs({"checksum"})
    .SetKernelFn(GUARDED_KERNEL(ReadMemory));

// Sets the first GPU's free bytes and returns null, or returns why that failed.
extern "C" __attribute__((visibility("default"))) const char* predictor_cuda_free_memory(size_t* free) {
  size_t total;
  cudaError_t error = cudaSetDevice(0);
  if (error == cudaSuccess) error = cudaMemGetInfo(free, &total);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
