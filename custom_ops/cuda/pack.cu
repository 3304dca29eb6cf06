// Plain rows to strips, quantizing on the way, and back.
#include "common/gguf_blocks.h"
#include "cuda/kernels.h"
#include "cuda/strips.h"

namespace predictor::cuda {
namespace {

constexpr int kEmbedThreads = 128;

ON_DEVICE float Reciprocal(float value) { return fabsf(value) > 1e-30f ? 1 / value : 0; }

ON_DEVICE float Level(float value, float half) { return rintf(Clamp(value, -half, half - 1)); }

__device__ float ReadSource(const PackJob& job, int row, int input) {
  if (row >= job.rows || input >= job.inputs) return 0;
  const size_t index = static_cast<size_t>(row) * job.inputs + input;
  if (job.source_format == Format::kFloat32) return static_cast<const float*>(job.source)[index];
  return FromSixteenBits(job.source_format == Format::kFloat16,
                         static_cast<const uint16_t*>(job.source)[index]);
}

// The same search, in the same order, as ChooseScales in cpu/kernels/pack.h.
__device__ float ChooseScale(const float* weights, float half) {
  float largest = 0, best_scale = 0, best_error = INFINITY;
  for (int i = 0; i < kGroup; ++i) largest = fabsf(weights[i]) > fabsf(largest) ? weights[i] : largest;
  if (half == 8) return largest / -half;
#pragma unroll 1
  for (int attempt = 0; attempt < 8; ++attempt) {
    const float offset = (attempt + 1) / 2 * (attempt % 2 ? -0.25f : 0.25f);
    const float inverse = -(half + offset) * Reciprocal(largest);
    float cross = 0, squares = 0, error = 0;
    for (int i = 0; i < kGroup; ++i) {
      const float level = Level(weights[i] * inverse, half);
      cross = fmaf(weights[i], level, cross);
      squares = fmaf(level, level, squares);
    }
    const float scale = cross * Reciprocal(squares);
    for (int i = 0; i < kGroup; ++i) {
      const float miss = fmaf(-scale, Level(weights[i] * inverse, half), weights[i]);
      error = fmaf(miss, miss, error);
    }
    if (!(error >= best_error)) best_scale = scale, best_error = error;
  }
  return best_scale;
}

// int1's scale: over the span that holds `group`.
__device__ float MeanMagnitude(const PackJob& job, int row, int group) {
  constexpr int kInputs = Span(Format::kInt1) * kGroup;
  float sum = 0;
  for (int i = 0; i < kInputs; ++i)
    sum += fabsf(ReadSource(job, row, group * kGroup / kInputs * kInputs + i));
  return sum / kInputs;
}

// Reads one group of one row, as levels if the format is an integer one, and returns its float16 scale.
template <Format kFormat>
__device__ uint16_t ReadGroup(const PackJob& job, int row, int group, float* values) {
  constexpr float kHalf = 1ULL << (Bits(kFormat) - 1);
  if constexpr (HasGgufBlocks(kFormat)) {
    if (IsInteger(job.source_format)) {  // scales and levels only change places
      for (int i = 0; i < kGroup; ++i) values[i] = 0;
      if (row >= job.rows || group * kGroup >= job.inputs) return 0;
      const GgufGroup<kFormat> stored(
          static_cast<const uint8_t*>(job.source) + row * GgufRowBytes(kFormat, job.inputs), group);
      for (int i = 0; i < kGroup; ++i) values[i] = (stored.Quad(i / 4) >> (i % 4 * 8) & 0xff) - kHalf;
      return stored.Scale();
    }
  }
  for (int i = 0; i < kGroup; ++i) values[i] = ReadSource(job, row, group * kGroup + i);
  if (!IsInteger(kFormat)) return 0;
  if (kFormat == Format::kInt1) return ToSixteenBits(true, MeanMagnitude(job, row, group));
  const uint16_t scale = ToSixteenBits(true, ChooseScale(values, kHalf));
  const float inverse = Reciprocal(FromSixteenBits(true, scale));
  for (int i = 0; i < kGroup; ++i) values[i] = Level(values[i] * inverse, kHalf);
  return scale;
}

// Grid: [steps][panels]. A thread reads one group of one row, and then each of the two warps makes a strip.
template <Format kFormat>
__global__ void PackKernel(PackJob job) {
  __shared__ float values[kPanel][kStepInputs + 1];
  __shared__ uint32_t scales[kPanel][2];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, step = blockIdx.x;
  scales[lane][warp] =
      ReadGroup<kFormat>(job, blockIdx.y * kPanel + lane, 2 * step + warp, values[lane] + warp * kGroup);
  __syncthreads();
  Strip<kFormat> strip{};
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i)
    strip.Set(i / 2, i % 2, values[OutputOf(warp, lane, i / 2 % 2)][InputOf(lane, i / 2) + i % 2]);
#pragma unroll
  for (int group = 0; group < 2; ++group)
    strip.scales[group] = scales[OutputOf(warp, lane, 0)][group] | scales[OutputOf(warp, lane, 1)][group]
                                                                       << 16;
  strip.Store(StripAt(job.weight, kFormat, 2 * (job.first_panel + blockIdx.y) + warp, step), lane);
}

// A thread reads one lane's share of a strip. Grid: [rows].
template <Format kFormat>
__global__ void EmbedKernel(EmbedJob job) {
  const int token = job.tokens[blockIdx.x], index = token / kPanel * 2 + token / 8 % 2;
  const int lane = token % 8 * 4 + threadIdx.x % 4, half = token / 16 % 2;
  float* out = job.out + static_cast<size_t>(blockIdx.x) * job.inputs;
  for (int step = threadIdx.x / 4; step * kStepInputs < job.inputs; step += kEmbedThreads / 4) {
    Strip<kFormat> strip;
    strip.Load(StripAt(job.weight, kFormat, index, step), lane);
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int input = step * kStepInputs + InputOf(lane, i / 2) + i % 2;
      if (i / 2 % 2 == half && input < job.inputs) out[input] = strip.Value(i / 2, i % 2);
    }
  }
}

}  // namespace

void Pack(PackJob job, Device& device) {
  const bool is_gguf = IsInteger(job.source_format);
  const size_t bytes = job.rows * (is_gguf ? GgufRowBytes(job.source_format, job.inputs)
                                           : static_cast<size_t>(job.inputs) * Bits(job.source_format) / 8);
  job.source = std::get<0>(device.Stage(HostSpan<uint8_t>{static_cast<const uint8_t*>(job.source), bytes}));
  WithFormat(job.weight.format, [&](auto format) {
    const dim3 grid(Steps(job.weight), CeilDiv(job.rows, kPanel));
    device.Launch("pack", PackKernel<decltype(format)::value>, grid, 2 * kLanes, job);
  });
}

void Embed(EmbedJob job, Device& device) {
  std::tie(job.tokens) = device.Stage(HostSpan<int32_t>{job.tokens, static_cast<size_t>(job.rows)});
  WithFormat(job.weight.format, [&](auto format) {
    device.Launch("embed", EmbedKernel<decltype(format)::value>, dim3(job.rows), kEmbedThreads, job);
  });
}

}  // namespace predictor::cuda
