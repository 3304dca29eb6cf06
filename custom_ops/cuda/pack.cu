// Plain rows to strips, quantizing on the way, and back.
#include "cuda/kernels.h"
#include "cuda/strips.h"

namespace predictor::cuda {
namespace {

constexpr int kEmbedThreads = 128;

using Words = uint32_t;
using Floats = float;
ON_DEVICE float ToFloats(int value) { return value; }
ON_DEVICE float AsFloats(uint32_t bits) { return __uint_as_float(bits); }
#define PREDICTOR_INLINE ON_DEVICE
#include "common/stored_blocks.h"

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

// One group of one row. Its values are as Strip::Set takes them.
struct Group {
  float values[kGroup];
  uint16_t scales[2], offsets[2];  // of each part
};

template <Format kFormat>
__device__ void ReadBlock(const PackJob& job, int row, int group, Group& out) {
  constexpr Layout kLayout = LayoutOf(kFormat);
  constexpr float kHalf = 1 << (kLayout.bits - 1);
  const uint8_t* first = static_cast<const uint8_t*>(job.source) + row * StoredRowBytes(kFormat, job.inputs) +
                         static_cast<size_t>(group / kLayout.span) * kLayout.block_bytes;
  const auto word = [&](int at) {
    uint32_t four = 0;
    for (int i = 0; i < 4 && at + i < kLayout.block_bytes; ++i) four |= uint32_t{first[at + i]} << 8 * i;
    return four;
  };
  const StoredBlock<kFormat, decltype(word)> block(word);
#pragma unroll 1
  for (int i = 0; i < kGroup; ++i)
    out.values[i] = (block.Quad(group % kLayout.span, i / 4) >> (i % 4 * 8) & 0xff) - kHalf;
  const auto half = [&](int index) { return FromSixteenBits(true, block.HalfField(index)); };
  const auto byte = [&](int index) -> int { return static_cast<int8_t>(block.ByteField(index)); };
#pragma unroll 1
  for (int part = 0; part < kLayout.parts; ++part) {
    const Affine own =
        AffineOf<kFormat>(half(0), half(1), byte, group % kLayout.span * kLayout.parts + part, kHalf);
    out.scales[part] = HasStoredScales(kFormat) ? block.HalfField(0) : ToSixteenBits(false, own.scale);
    out.offsets[part] = kLayout.HasOffsets() ? ToSixteenBits(false, own.offset) : 0;
  }
}

template <Format kFormat>
__device__ void ReadFloats(const PackJob& job, int row, int group, Group& out) {
  constexpr float kHalf = 1ULL << (Bits(kFormat) - 1);
  for (int i = 0; i < kGroup; ++i) out.values[i] = ReadSource(job, row, group * kGroup + i);
  if (!IsInteger(kFormat)) return;
  if (kFormat == Format::kInt1)
    return void(out.scales[0] = ToSixteenBits(true, MeanMagnitude(job, row, group)));
  out.scales[0] = ToSixteenBits(true, ChooseScale(out.values, kHalf));
  const float inverse = Reciprocal(FromSixteenBits(true, out.scales[0]));
  for (int i = 0; i < kGroup; ++i) out.values[i] = Level(out.values[i] * inverse, kHalf);
}

// Grid: [steps][panels]. A thread reads one group of one row, and then each of the two warps makes a strip.
template <Format kFormat>
__global__ void __launch_bounds__(2 * kLanes) PackKernel(PackJob job) {
  __shared__ Group groups[kPanel][2];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, step = blockIdx.x;
  const int row = blockIdx.y * kPanel + lane, group = 2 * step + warp;
  Group& own = groups[lane][warp] = {};
  if (row < job.rows && group * kGroup < job.inputs) {
    if constexpr (LayoutOf(kFormat).block_bytes > 0)
      if (IsInteger(job.source_format)) ReadBlock<kFormat>(job, row, group, own);
    if constexpr (!IsStoredOnly(kFormat))
      if (!IsInteger(job.source_format)) ReadFloats<kFormat>(job, row, group, own);
  }
  __syncthreads();
  Strip<kFormat> strip{};
  const Group* outputs[] = {groups[OutputOf(warp, lane, 0)], groups[OutputOf(warp, lane, 1)]};
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
    const int input = InputOf(lane, i / 2) + i % 2;
    strip.Set(i / 2, i % 2, outputs[i / 2 % 2][i / kFragments].values[input % kGroup]);
  }
#pragma unroll
  for (int i = 0; i < 2 * strip.kParts; ++i) {
    constexpr int kParts = LayoutOf(kFormat).parts;
    const Group& from = outputs[i % 2][i / 2 / kParts];
    strip.scales[i / 2] |= uint32_t{from.scales[i / 2 % kParts]} << i % 2 * 16;
    if constexpr (HasOffsets(kFormat))
      strip.scales[strip.kParts + i / 2] |= uint32_t{from.offsets[i / 2 % kParts]} << i % 2 * 16;
  }
  strip.Store(StripAt(job.weight, kFormat, 2 * (job.first_panel + blockIdx.y) + warp, step), lane);
}

struct EmbedPass {
  EmbedJob job;
  uint4 table;
};

// A thread reads one lane's share of a strip. Grid: [rows].
template <Format kFormat>
__global__ void EmbedKernel(EmbedPass pass) {
  const EmbedJob& job = pass.job;
  const int token = job.tokens
                        ? job.tokens[blockIdx.x]
                        : ColumnOf(job.numbers[static_cast<size_t>(blockIdx.x) * job.stride], job.table_rows);
  const int index = token / kPanel * 2 + token / 8 % 2;
  const int lane = token % 8 * 4 + threadIdx.x % 4, half = token / 16 % 2;
  float* out = job.out + static_cast<size_t>(blockIdx.x) * job.inputs;
  for (int step = threadIdx.x / 4; step * kStepInputs < job.inputs; step += kEmbedThreads / 4) {
    Strip<kFormat> strip;
    strip.Load(StripAt(job.weight, kFormat, index, step), lane);
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int input = step * kStepInputs + InputOf(lane, i / 2) + i % 2;
      if (i / 2 % 2 == half && input < job.inputs) out[input] = strip.Value(i / 2, i % 2, pass.table);
    }
  }
}

}  // namespace

void Pack(PackJob job, Device& device) {
  const bool is_blocks = IsInteger(job.source_format);
  const size_t bytes = job.rows * (is_blocks ? StoredRowBytes(job.source_format, job.inputs)
                                             : static_cast<size_t>(job.inputs) * Bits(job.source_format) / 8);
  job.source = std::get<0>(device.Stage(HostSpan<uint8_t>{static_cast<const uint8_t*>(job.source), bytes}));
  WithFormat(job.weight.format, [&](auto format) {
    const dim3 grid(Steps(job.weight), CeilDiv(job.rows, kPanel));
    device.Launch("pack", PackKernel<decltype(format)::value>, grid, 2 * kLanes, job);
  });
}

void Embed(EmbedJob job, Device& device) {
  if (job.tokens)
    std::tie(job.tokens) = device.Stage(HostSpan<int32_t>{job.tokens, static_cast<size_t>(job.rows)});
  WithStrips(job.weight.format, [&](auto format) {
    device.Launch("embed", EmbedKernel<decltype(format)::value>, dim3(job.rows), kEmbedThreads,
                  EmbedPass{job, TableOf(job.weight.format)});
  });
}

}  // namespace predictor::cuda
