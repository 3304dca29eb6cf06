// Plain rows to packed blocks, quantizing on the way, and back.
#include "common/gguf_blocks.h"
#include "cuda/kernels.h"
#include "cuda/lane_weights.h"

namespace predictor::cuda {
namespace {

constexpr int kEmbedThreads = 128;

__device__ __forceinline__ float Reciprocal(float value) { return fabsf(value) > 1e-30f ? 1 / value : 0; }

__device__ __forceinline__ float Level(float value, float half) {
  return rintf(Clamp(value, -half, half - 1));
}

__device__ float ReadSource(const PackJob& job, int row, int input) {
  if (row >= job.rows || input >= job.inputs) return 0;
  const size_t index = static_cast<size_t>(row) * job.inputs + input;
  if (job.source_format == Format::kFloat32) return static_cast<const float*>(job.source)[index];
  const uint16_t bits = static_cast<const uint16_t*>(job.source)[index];
  return job.source_format == Format::kBfloat16 ? FromBfloat16(bits) : FromHalf(bits);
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

// int1's scale: over the span that holds `block`.
__device__ float MeanMagnitude(const PackJob& job, int row, int block) {
  constexpr int kInputs = Span(Format::kInt1) * kGroup;
  float sum = 0;
  for (int i = 0; i < kInputs; ++i)
    sum += fabsf(ReadSource(job, row, block * kGroup / kInputs * kInputs + i));
  return sum / kInputs;
}

// One warp a block of weights. Grid: [blocks][panels].
template <Format kFormat>
__global__ void PackKernel(PackJob job) {
  using Weights = LaneWeights<kFormat>;
  __shared__ float values[kPanel][kGroup + 1];
  const int lane = threadIdx.x, block = blockIdx.x, panel = blockIdx.y;
  for (int output = 0; output < kPanel; ++output) {
    values[output][lane] = ReadSource(job, panel * kPanel + output, block * kGroup + lane);
  }
  __syncthreads();
  Weights weights{};
  if constexpr (Weights::kIsInteger) {
    __shared__ uint32_t scales[kPanel];
    constexpr float kHalf = 1 << (Weights::kBits - 1);
    scales[lane] = ToHalf(kFormat == Format::kInt1 ? MeanMagnitude(job, panel * kPanel + lane, block)
                                                   : ChooseScale(values[lane], kHalf));
    __syncthreads();
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const int output = lane / 4 + 8 * line;
      weights.scales[line / 2] |= scales[output] << (line % 2 * 16);
      const float inverse = Reciprocal(FromHalf(scales[output]));
#pragma unroll
      for (int i = 0; i < kLaneInputs; ++i) {
        const float value = values[output][lane % 4 * kLaneInputs + i];
        const int sign = value >= 0 ? 1 : -1;
        weights.SetLevel(line, i,
                         kFormat == Format::kInt1 ? sign : __float2int_rn(Level(value * inverse, kHalf)));
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLines * kLaneInputs; ++i) {
      const float value = values[lane / 4 + 8 * (i / kLaneInputs)][lane % 4 * kLaneInputs + i % kLaneInputs];
      if constexpr (Weights::kBits == 32) {
        weights.words[i] = __float_as_uint(value);
      } else {
        weights.words[i / 2] |= ToSixteenBits<kFormat>(value) << (i % 2 * 16);
      }
    }
  }
  weights.Store(job.weight.Panel(job.first_panel + panel), block, lane);
}

// One warp a block of weights, whose scales and levels only change places. Grid: [blocks][panels].
template <Format kFormat>
__global__ void PackGgufKernel(PackJob job) {
  const int lane = threadIdx.x, block = blockIdx.x, panel = blockIdx.y;
  LaneWeights<kFormat> weights{};
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    const int row = panel * kPanel + lane / 4 + 8 * line;
    if (row >= job.rows) continue;
    const GgufGroup<kFormat> group(
        static_cast<const uint8_t*>(job.source) + row * GgufRowBytes(kFormat, job.inputs), block);
    weights.scales[line / 2] |= static_cast<uint32_t>(group.Scale()) << (line % 2 * 16);
#pragma unroll
    for (int i = 0; i < kLaneInputs; ++i) {
      const int code = group.Quad(lane % 4 * 2 + i / 4) >> (i % 4 * 8) & 0xff;
      weights.SetLevel(line, i, code - (1 << (Bits(kFormat) - 1)));
    }
  }
  weights.Store(job.weight.Panel(job.first_panel + panel), block, lane);
}

// A thread reads one lane's share of a block. Grid: [rows].
template <Format kFormat>
__global__ void EmbedKernel(EmbedJob job) {
  const int token = job.tokens[blockIdx.x];
  const uint8_t* panel = job.weight.Panel(token / kPanel);
  float* out = job.out + static_cast<size_t>(blockIdx.x) * job.inputs;
  for (int first = threadIdx.x * kLaneInputs; first < job.inputs; first += kEmbedThreads * kLaneInputs) {
    LaneWeights<kFormat> weights;
    weights.Load(panel, first / kGroup, token % 8 * 4 + first % kGroup / kLaneInputs);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
#pragma unroll
      for (int i = 0; i < kLaneInputs; ++i) {
        if (line == token % kPanel / 8 && first + i < job.inputs) out[first + i] = weights.Value(line, i);
      }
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
    constexpr Format kFormat = decltype(format)::value;
    const dim3 grid(job.weight.blocks, CeilDiv(job.rows, kPanel));
    if constexpr (HasGgufBlocks(kFormat)) {
      if (is_gguf) return device.Launch("pack", PackGgufKernel<kFormat>, grid, kLanes, job);
    }
    device.Launch("pack", PackKernel<kFormat>, grid, kLanes, job);
  });
}

void Embed(EmbedJob job, Device& device) {
  std::tie(job.tokens) = device.Stage(HostSpan<int32_t>{job.tokens, static_cast<size_t>(job.rows)});
  WithFormat(job.weight.format, [&](auto format) {
    device.Launch("embed", EmbedKernel<decltype(format)::value>, dim3(job.rows), kEmbedThreads, job);
  });
}

}  // namespace predictor::cuda
