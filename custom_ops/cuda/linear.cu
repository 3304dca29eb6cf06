#include "cuda/linear.h"
#include "cuda/strips.h"

namespace predictor::cuda {
namespace {

constexpr int kMostNormThreads = 512, kThreads = 128;

// Grid: [rows][runs of columns; one with a norm]. A thread takes 8 columns at a time. The bound on
// registers lets a block share a multiprocessor with the products that it overlaps.
template <bool kIsAligned>
__global__ void __launch_bounds__(kMostNormThreads, kIsAligned ? 2 : 1) NormKernel(NormJob job) {
  LetNextKernelStart();
  const int row = blockIdx.x, first = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  const int end = max(job.width, job.out.padded), stride = 8 * gridDim.y * blockDim.x;
  const size_t start = static_cast<size_t>(row) * job.width;
  auto load = [&](float (&to)[8], const float* from, size_t offset, int column) {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = 0;
    if (!from || column >= job.width) return;
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      LoadFour<kIsAligned>(to + i, from + offset + column + i, job.width - column - i);
  };
  float x[8] = {}, weight[8], squares = 0;
  load(weight, job.norm.weight, 0, first);
  AwaitEarlierKernels();
#pragma unroll 1
  for (int column = first; column < job.width; column += stride) {
    float added[8];
    load(x, job.residual, start, column);
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      job.added.Sum<kIsAligned>(added + i, row, column + i, job.width - column - i);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] += added[i], squares += x[i] * x[i];
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      if (job.sum) StoreFour<kIsAligned>(job.sum + start + column + i, x + i, job.width - column - i);
  }
  if (!job.out.data) return;
  const float factor =
      job.norm.weight ? rsqrtf(AcrossBlock(squares, Add{}) / job.width + job.norm.epsilon) : 1;
#pragma unroll 1
  for (int column = first; column < end; column += stride) {
    if (stride < end) {  // the row does not fit the registers
      load(x, job.sum ? job.sum : job.residual, start, column);
      load(weight, job.norm.weight, 0, column);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = job.norm.weight ? x[i] * weight[i] * factor : x[i];
    job.out.Store(row, column, x);
  }
  job.cleared.ClearPadding(row);
}

struct GateJob {
  Parts parts;  // each panel is 16 gates and their 16 ups
  Function gate;
  Activations out;
};

// Grid: [rows][runs of outputs]. A thread takes four.
__global__ void __launch_bounds__(kThreads) GateKernel(GateJob job) {
  LetNextKernelStart();
  const int first = 4 * (blockIdx.y * kThreads + threadIdx.x), column = first / 16 * kPanel + first % 16;
  AwaitEarlierKernels();
  if (first >= job.out.inputs) return;
  float gate[4], up[4];
  job.parts.Sum<true>(gate, blockIdx.x, column, 4);
  job.parts.Sum<true>(up, blockIdx.x, column + 16, 4);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (first + i < job.out.inputs)
      job.out.Store(blockIdx.x, first + i, {Activate(job.gate, gate[i]) * up[i]});
}

struct ConvertJob {
  Activations from, to;
};

// Grid: [rows][runs of inputs]. A thread takes two.
__global__ void __launch_bounds__(kThreads) ConvertKernel(ConvertJob job) {
  LetNextKernelStart();
  const int first = 2 * (blockIdx.y * kThreads + threadIdx.x);
  AwaitEarlierKernels();
  auto load = [&](int input) { return input < job.from.inputs ? job.from.Load(blockIdx.x, input) : 0; };
  if (first < job.to.padded) job.to.Store(blockIdx.x, first, {load(first), load(first + 1)});
}

Parts MultiplyInParts(const Activations& x, const Rows& rows, const Matrix& weight, int spare, Scratch use,
                      Device& device) {
  const int count = std::min(PartsFor(weight), kMostParts - spare), stride = weight.panels * kPanel;
  const size_t step = static_cast<size_t>(rows.count) * stride;
  float* parts = device.Get<float>(use, (count + spare) * step);
  Multiply({weight, x, rows, count, parts, stride}, device);
  return {parts, count + spare, stride, step};
}

// up (down x), as [rows][the base's padded outputs].
void Adapt(Activations x, const Rows& rows, const LowRank& adapter, float* out, Device& device) {
  if (x.type != adapter.down.format) {
    const Activations own = InputsFor(adapter.down, rows, x.inputs, Scratch::kAdapterInput, device);
    const dim3 grid(rows.count, CeilDiv(own.padded, 2 * kThreads));
    device.Chain("an adapter", ConvertKernel, grid, kThreads, ConvertJob{x, own});
    x = own;
  }
  const Parts narrow = MultiplyInParts(x, rows, adapter.down, 0, Scratch::kAdapterParts, device);
  x = InputsFor(adapter.up, rows, narrow.stride, Scratch::kAdapterInput, device);
  Norm({rows.count, narrow.stride, nullptr, narrow, nullptr, {}, x, {}}, device);
  Multiply({adapter.up, x, rows, 1, out, adapter.PaddedOutputs()}, device);
}

}  // namespace

void Norm(const NormJob& job, Device& device) {
  const int eights = CeilDiv(std::max(job.width, job.out.padded), 8),
            runs = CeilDiv(eights, kMostNormThreads);
  const bool is_aligned = job.width % 8 == 0 && AreAligned(job.residual, job.sum, job.norm.weight);
  device.Chain("the norm", is_aligned ? NormKernel<true> : NormKernel<false>,
               dim3(job.rows, job.norm.weight ? 1 : runs), RoundUp(CeilDiv(eights, runs), kLanes), job);
}

Parts Project(const Activations& x, const Rows& rows, const Matrix& weight, const LowRank& adapter,
              Device& device) {
  const Parts parts = MultiplyInParts(x, rows, weight, adapter.IsPresent(), Scratch::kParts, device);
  if (adapter.IsPresent())  // its product is the last part
    Adapt(x, rows, adapter, const_cast<float*>(parts.data) + (parts.count - 1) * parts.step, device);
  return parts;
}

void ProjectGated(const Activations& x, const Rows& rows, const Matrix& weight, const LowRank& adapter,
                  Function gate, const Activations& out, Device& device) {
  if (!adapter.IsPresent() && x.type != Format::kFloat32 && out.type == x.type)
    return Multiply({weight, x, rows, 1, nullptr, 0, out, gate}, device);
  const GateJob job{Project(x, rows, weight, adapter, device), gate, out};
  device.Chain("the gate", GateKernel, dim3(rows.count, CeilDiv(out.inputs, 4 * kThreads)), kThreads, job);
}

}  // namespace predictor::cuda
