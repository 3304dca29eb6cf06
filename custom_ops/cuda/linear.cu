// The matrix product, with the norm before it and the activation or residual after it.
//
// A block of threads takes one panel and up to 8 tiles of 8 rows. Warp w adds blocks w, w + 8, ... of the
// inputs, and the warps' sums are added in order. So the order of a sum never depends on the row count.
#include "cuda/kernels.h"
#include "cuda/lane_weights.h"
#include "cuda/tensor_cores.h"

namespace predictor::cuda {
namespace {

constexpr int kTileRows = 8;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
static_assert(kThreads == kTileRows * kPanel, "a thread finishes one value of a tile");

template <Format kFormat>
constexpr int kGroupWords = IsInteger(kFormat) ? 8 : Bits(kFormat);

struct Product {
  LinearJob job;
  int padded_rows;
  uint32_t* groups;     // the activations, in the weights' type or int8: [block][padded row][kGroupWords]
  float* scales;        // of int8 groups: [block][padded row]
  const float* addend;  // the adapter's product, [rows][panels][kPanel]; or null
};

// Normalises and rounds a row; a thread takes 4 inputs. Grid: [padded rows][runs of inputs].
template <Format kFormat>
__global__ void __launch_bounds__(kThreads) PrepareKernel(Product product) {
  const LinearJob& job = product.job;
  const int row = blockIdx.x, first = 4 * (blockIdx.y * kThreads + threadIdx.x);
  const int inputs = row < job.rows ? job.inputs : 0;
  const float* x = job.x + static_cast<size_t>(row < job.rows ? row : 0) * job.inputs;
  float factor = 1;
  if (job.norm) {
    float squares = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < inputs; i += kThreads) squares = fmaf(x[i], x[i], squares);
    factor = 1 / sqrtf(AcrossBlock<kThreads>(squares, Add{}) / job.inputs + job.epsilon);
  }
  float values[4], largest = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i] = first + i >= inputs ? 0
                : job.norm          ? x[first + i] * factor * job.norm[first + i]
                                    : x[first + i];
    largest = fmaxf(largest, values[i] == values[i] ? fabsf(values[i]) : INFINITY);
  }
  if constexpr (IsInteger(kFormat)) largest = AcrossLanes<kGroup / 4>(largest, Larger{});
  if (first / kGroup >= job.weight.blocks) return;
  const size_t group = static_cast<size_t>(first / kGroup) * product.padded_rows + row;
  uint32_t* to = product.groups + (group * kGroup + first % kGroup) * kGroupWords<kFormat> / kGroup;
  if constexpr (IsInteger(kFormat)) {
    const float inverse = largest > 1e-30f ? 127 / largest : 0;
    uint32_t quad = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      quad |= static_cast<uint32_t>(__float2int_rn(values[i] * inverse) & 0xff) << 8 * i;
    *to = quad;
    // Rounding would hide a NaN or an infinity, so the scale carries it on.
    if (first % kGroup == 0) product.scales[group] = largest < INFINITY ? largest / 127 : NAN;
  } else if constexpr (kFormat == Format::kFloat32) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = __float_as_uint(values[i]);
  } else {
    to[0] = ToSixteenBits<kFormat>(values[0]) | ToSixteenBits<kFormat>(values[1]) << 16;
    to[1] = ToSixteenBits<kFormat>(values[2]) | ToSixteenBits<kFormat>(values[3]) << 16;
  }
}

using TileSums = float[kTileRows][kPanel + 1];

// A lane's running sums for one tile, on the tensor cores: weights are A, and the tile's rows are B's
// columns.
template <Format kFormat>
struct Tile {
  struct Inputs {
    uint32_t words[kGroupWords<kFormat> / 4], scales[2];

    // `group` is that of the tile's first row.
    __device__ __forceinline__ void Load(const Product& product, size_t group, int lane) {
      constexpr int kWords = kGroupWords<kFormat> / 4;
      LoadWords<kWords>(words, product.groups + group * kGroupWords<kFormat> + lane * kWords);
      if constexpr (IsInteger(kFormat)) LoadWords<2>(scales, product.scales + group + lane % 4 * 2);
    }
  };

  float sums[2][4];  // for each half of the panel

  __device__ __forceinline__ void Accumulate(const LaneWeights<kFormat>& weights, const Inputs& x) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (IsInteger(kFormat)) {
        const int quad = 4 * half;
        int dots[4] = {};
        MultiplyInt8(dots,
                     make_uint4(weights.Quad(quad), weights.Quad(quad + 2), weights.Quad(quad + 1),
                                weights.Quad(quad + 3)),
                     make_uint2(x.words[0], x.words[1]));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scale = weights.Scale(2 * half + i / 2) * __uint_as_float(x.scales[i % 2]);
          sums[half][i] = fmaf(static_cast<float>(dots[i]), scale, sums[half][i]);
        }
      } else {
#pragma unroll
        for (int word = 0; word < 4; word += 2) {
          const uint32_t* own = weights.words + 8 * half + word;
          const uint4 a = make_uint4(own[0], own[4], own[1], own[5]);
          const uint2 b = make_uint2(x.words[word], x.words[word + 1]);
          if constexpr (kFormat == Format::kBfloat16) {
            MultiplyBfloat16(sums[half], a, b);
          } else {
            MultiplyFloat16(sums[half], a, b);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void Write(TileSums& to, int lane) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i / 4][i % 4];
  }
};

// The tensor cores would round float32 to 10 bits, so it takes plain multiply-adds.
template <>
struct Tile<Format::kFloat32> {
  struct Inputs {
    const uint32_t* first_row;

    __device__ __forceinline__ void Load(const Product& product, size_t group, int lane) {
      first_row = product.groups + group * kGroup + lane % 4 * kLaneInputs;
    }
  };

  float sums[kTileRows][kLines];

  __device__ __forceinline__ void Accumulate(const LaneWeights<Format::kFloat32>& weights, const Inputs& x) {
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      float values[kLaneInputs];
      LoadEight(values, x.first_row + row * kGroup);
#pragma unroll
      for (int i = 0; i < kLines * kLaneInputs; ++i) {
        const int line = i % kLines, input = i / kLines;
        sums[row][line] = fmaf(weights.Value(line, input), values[input], sums[row][line]);
      }
    }
  }

  __device__ __forceinline__ void Write(TileSums& to, int lane) const {
#pragma unroll
    for (int i = 0; i < kTileRows * kLines; ++i) {
      const float sum = AcrossLanes<4>(sums[i / kLines][i % kLines], Add{});
      if (lane % 4 == 0) to[i / kLines][lane / 4 + i % kLines * 8] = sum;
    }
  }
};

__device__ __forceinline__ void Finish(const Product& product, const TileSums* of_warp, int first_row,
                                       int panel) {
  const LinearJob& job = product.job;
  const int row = threadIdx.x / kPanel, column = threadIdx.x % kPanel;
  const int width = job.gated ? kPanel / 2 : kPanel, output = panel * width + column;
  if (first_row + row >= job.rows || column >= width || output >= job.outputs) return;
  auto total = [&](int at) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp][row][at];
    const size_t run = static_cast<size_t>(first_row + row) * job.weight.panels + panel;
    return product.addend ? sum + product.addend[run * kPanel + at] : sum;
  };
  float value = total(column);
  if (job.gated) value = value / (1 + expf(Clamp(-value, -80.0f, 80.0f))) * total(column + width);
  if (job.bias) value += job.bias[output];
  const size_t index = static_cast<size_t>(first_row + row) * job.outputs + output;
  job.out[index] = job.residual ? value + job.residual[index] : value;
}

// Adds kCount of the warp's blocks. There is no branch here, so that no load has to wait behind one: a tile
// past the end repeats the last, and is never written.
template <int kCount, Format kFormat, int kTiles>
__device__ __forceinline__ void AddBlocks(const Product& product, int first, int first_row,
                                          Tile<kFormat> (&tiles)[kTiles]) {
  const int lane = threadIdx.x % kLanes;
  const uint8_t* panel = product.job.weight.data +
                         static_cast<size_t>(blockIdx.y) * product.job.weight.blocks * BlockBytes(kFormat);
  LaneWeights<kFormat> weights[kCount];
#pragma unroll
  for (int step = 0; step < kCount; ++step) {
    weights[step].Load(panel, first + step * kWarps, lane);
  }
#pragma unroll
  for (int step = 0; step < kCount; ++step) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = min(first_row + tile * kTileRows, product.padded_rows - kTileRows);
      typename Tile<kFormat>::Inputs inputs;
      inputs.Load(product, static_cast<size_t>(first + step * kWarps) * product.padded_rows + row, lane);
      tiles[tile].Accumulate(weights[step], inputs);
    }
  }
}

// Grid: [runs of kTiles tiles][panels], so that blocks that share weights run together and meet in the cache.
template <Format kFormat, int kTiles>
__global__ void __launch_bounds__(kThreads, kTiles > 2 || kFormat == Format::kFloat32 ? 1 : 2)
    MultiplyKernel(Product product) {
  // Blocks of weights that a warp asks for before it uses the first, to keep the memory busy.
  constexpr int kAhead = kFormat == Format::kFloat32 ? 1 : kTiles > 2 ? 2 : 4;
  __shared__ TileSums of_warp[kWarps];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, blocks = product.job.weight.blocks;
  const int first_row = blockIdx.x * kTiles * kTileRows;
  Tile<kFormat> tiles[kTiles] = {};
  int block = warp;
  for (; block + (kAhead - 1) * kWarps < blocks; block += kAhead * kWarps)
    AddBlocks<kAhead>(product, block, first_row, tiles);
  for (; block < blocks; block += kWarps) AddBlocks<1>(product, block, first_row, tiles);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (first_row + tile * kTileRows >= product.padded_rows) break;
    tiles[tile].Write(of_warp[warp], lane);
    __syncthreads();  // every warp's sums are written
    Finish(product, of_warp, first_row + tile * kTileRows, blockIdx.y);
    __syncthreads();  // and read
  }
}

template <Format kFormat, int kTiles>
void Multiply(const Product& product, Device& device) {
  const dim3 grid(CeilDiv(product.padded_rows, kTiles * kTileRows), product.job.weight.panels);
  device.Launch("linear", MultiplyKernel<kFormat, kTiles>, grid, kThreads, product);
}

template <Format kFormat>
void LinearIn(const LinearJob& job, const float* addend, Device& device) {
  const int padded_rows = RoundUp(job.rows, kTileRows);
  const size_t groups = static_cast<size_t>(padded_rows) * job.weight.blocks,
               words = groups * kGroupWords<kFormat>;
  uint32_t* scratch = device.Get<uint32_t>(Scratch::kActivations, words + (IsInteger(kFormat) ? groups : 0));
  const Product product{job, padded_rows, scratch, reinterpret_cast<float*>(scratch + words), addend};
  const dim3 grid(padded_rows, CeilDiv(job.weight.blocks * kGroup, 4 * kThreads));
  device.Launch("the norm", PrepareKernel<kFormat>, grid, kThreads, product);
  if (job.rows <= kTileRows) return Multiply<kFormat, 1>(product, device);
  if (job.rows <= 2 * kTileRows) return Multiply<kFormat, 2>(product, device);
  Multiply<kFormat, kFormat == Format::kFloat32 ? 2 : 8>(product, device);
}

}  // namespace

void Linear(const LinearJob& job, Device& device) {
  float* addend = nullptr;
  if (const LowRank& adapter = job.adapter; adapter.IsPresent()) {
    const int rank = adapter.PaddedRank(), outputs = adapter.PaddedOutputs();
    float* narrow = device.Get<float>(Scratch::kAdapter, static_cast<size_t>(job.rows) * (rank + outputs));
    addend = narrow + static_cast<size_t>(job.rows) * rank;
    Linear({job.x, job.rows, job.inputs, job.norm, job.epsilon, adapter.down, nullptr, false, narrow, rank},
           device);
    Linear({narrow, job.rows, rank, nullptr, 0, adapter.up, nullptr, false, addend, outputs}, device);
  }
  WithFormat(job.weight.format, [&](auto format) { LinearIn<decltype(format)::value>(job, addend, device); });
}

}  // namespace predictor::cuda
