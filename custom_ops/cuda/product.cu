// The product on the tensor cores, for every row count and every format but float32.
//
// Weights are A, widened in registers, and rows are B's columns. A copier fills a ring of stages in shared
// memory, and groups of four warps multiply. wgmma and mma.sync give the same bits for the same order of k.
#include "cuda/product.h"
#include "cuda/strips.h"

namespace predictor::cuda {

constexpr int kGroupThreads = 128;

template <Format kFormat, int kRows, bool kIsHopper>
struct Tile {
  static constexpr int kBits = Bits(kFormat);
  static constexpr int kSteps = kRows > 64 || kBits == 16 ? 1
                                : kBits > 4 || kRows > 16 ? 2
                                                          : 4;                     // in a stage
  static constexpr int kWeightBytes = kSteps * kTileStrips * StripBytes(kFormat);  // for each group
  static constexpr int kInputBytes = kSteps * kRows * kStepInputs * 2;
  static constexpr bool kByGroup = kIsHopper && kRows >= 32;  // with wgmma
  static constexpr int kStrips =
      !kIsHopper && kRows > 64 ? 2 : 1;  // for each warp, which has fewer rows then
  static constexpr int kMostGroups = kRows > (kIsHopper ? 64 : 32) ? 2 : 4;
  static constexpr int kCopyLanes = kIsHopper ? 1 : kGroupThreads;
  // Registers are given up by a whole group.
  static constexpr int kCopiers = kRows == 256 || !kIsHopper ? kGroupThreads : kLanes;
  static constexpr int kMostThreads = kGroupThreads * kMostGroups + kCopiers;
};

namespace {

constexpr int kMostStages = 16;

// The tile of 8 rows is slow on the portable path, and that of 256 needs setmaxnreg.
constexpr int FewestRows(bool is_hopper) { return is_hopper ? 8 : 16; }
constexpr int MostRows(bool is_hopper) { return is_hopper ? 256 : 128; }

struct Pass {
  ProductJob job;
  int stages, groups;
  uint4 table;
};

// What a block's copier and its warps share. A stage is the inputs, and then each group's weights.
struct Ring {
  uint8_t* memory;
  uint64_t* barriers;
  int stages, stage_bytes;
  int first, count;  // of this part, along k, in stages

  ON_DEVICE uint32_t Full(int stage) const { return Shared(barriers + stage); }
  ON_DEVICE uint32_t Empty(int stage) const { return Shared(barriers + kMostStages + stage); }
};

template <Format kFormat, int kRows, bool kIsHopper>
ON_DEVICE void FillStages(const Pass& pass, const Ring& ring, int expert) {
  using Own = Tile<kFormat, kRows, kIsHopper>;
  const ProductJob& job = pass.job;
  auto copy = [&](int stage, int offset, const uint8_t* from, int bytes, bool is_read_once) {
    const uint32_t to = Shared(ring.memory) + stage * ring.stage_bytes + offset;
    if constexpr (kIsHopper) {
      CopyBulk(to, from, bytes, ring.Full(stage), is_read_once);
    } else {
      for (int at = threadIdx.x % Own::kCopyLanes * 16; at < bytes; at += Own::kCopyLanes * 16)
        CopySixteen(to + at, from + at);
    }
  };
  const int along_k = Steps(job.weight) / Own::kSteps, last_tile = Tiles(job.weight) - 1;
  auto copy_weights = [&](int stage, int i) {
    for (int group = 0; group < pass.groups; ++group) {
      // A group past the end repeats the last tile, and stores nothing.
      const size_t tile =
          expert * (last_tile + 1) + min(static_cast<int>(blockIdx.y) * pass.groups + group, last_tile);
      copy(stage, Own::kInputBytes + group * Own::kWeightBytes,
           job.weight.data + (tile * along_k + ring.first + i) * Own::kWeightBytes, Own::kWeightBytes,
           gridDim.x == 1);
    }
  };
  // Weights don't depend on earlier kernels, so the memory stays busy while those run.
  const int ahead = min(ring.stages, ring.count);
  for (int i = 0; i < ahead; ++i) copy_weights(i, i);
  const uint8_t* inputs = static_cast<const uint8_t*>(job.x.data) +
                          (static_cast<size_t>(blockIdx.x) * along_k + ring.first) * Own::kInputBytes;
  AwaitEarlierKernels();  // the inputs are ready
  LetNextKernelStart();
  for (int i = 0, stage = 0, parity = 1; i < ring.count; ++i, inputs += Own::kInputBytes) {
    if (i >= ahead) Await(ring.Empty(stage), parity), copy_weights(stage, i);
    copy(stage, 0, inputs, Own::kInputBytes, false);
    if constexpr (kIsHopper) {
      ArriveExpecting(ring.Full(stage), ring.stage_bytes);
    } else {
      ArriveAfterCopies(ring.Full(stage));
    }
    if (++stage == ring.stages) stage = 0, parity ^= 1;
  }
  if constexpr (!kIsHopper) CommitCopies(), AwaitCopies<0>();
}

// wgmma's B: 8 x 8 matrices of 128 bytes, 128 bytes apart along k and 1024 along the rows, with no swizzle.
ON_DEVICE uint64_t DescribeInputs(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{128 >> 4} << 16 | uint64_t{1024 >> 4} << 32;
}

// The warp's strips of its group's tile, times its rows, which start at `first_row` of the block's.
template <Format kFormat, int kRows, bool kIsHopper, int kStrips, int kSums>
ON_DEVICE void MultiplyStages(float (&sums)[kStrips][kSums], const Ring& ring, int first_strip, int first_row,
                              const uint4& table) {
  using Own = Tile<kFormat, kRows, kIsHopper>;
  constexpr bool kIsHalf = kFormat == Format::kFloat16;
  constexpr int kUnrolled = Own::kSteps > 2 ? Own::kSteps : 2;
  static_assert(UnitSteps(kFormat) % kUnrolled == 0);
  const int lane = threadIdx.x % kLanes;
  auto release = [&](int stage) {
    __syncwarp();
    if (lane == 0) Arrive(ring.Empty(stage));
  };
  // Zeroing wgmma's sums by hand makes the compiler serialize it.
#pragma unroll
  for (int i = 0; i < kStrips * kSums * !Own::kByGroup; ++i) sums[i % kStrips][i / kStrips] = 0;
  uint32_t fragments[2][kStrips][kFragments];  // one step is widened while the one before is multiplied
#pragma unroll 1
  for (int done = 0, stage = 0, parity = 0, previous = -1; done < ring.count * Own::kSteps;
       done += kUnrolled) {
#pragma unroll
    for (int i = 0; i < kUnrolled; ++i) {
      const int step = i % Own::kSteps;
      auto& a = fragments[i % 2];
      if (step == 0) Await(ring.Full(stage), parity);
      const uint8_t* base = ring.memory + stage * ring.stage_bytes;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        Strip<kFormat> stored;
        stored.Load(base + Own::kInputBytes + first_strip / kTileStrips * Own::kWeightBytes +
                        (kTileStrips * step + first_strip % kTileStrips + strip) * StripBytes(kFormat),
                    lane);
        stored.Widen(a[strip], table);
      }
      const uint32_t inputs = Shared(base) + (step * kRows + first_row) * 128;
      if constexpr (Own::kByGroup) {
#pragma unroll
        for (uint32_t& fragment : a[0]) Pin(fragment);
        BeginGroup();
#pragma unroll
        for (int k = 0; k < 4; ++k)
          GroupMultiply<kIsHalf, kRows>(sums[0], a[0] + 4 * k, DescribeInputs(inputs + k * 256),
                                        done + i + k);
        CommitGroup();
        AwaitGroups<1>();  // the step before has been multiplied
        if (step == 0 && previous >= 0) release(previous);
      } else {
#pragma unroll
        for (int k = 0; k < 4; k += 2)
#pragma unroll
          for (int row = 0; row < 2 * kSums; row += 8) {
            uint32_t b[4];
            LoadMatrices(b, inputs + row * 128 + k * 256 + lane * 16);
#pragma unroll
            for (int j = 0; j < 2 * kStrips; ++j)
              WarpMultiply<kIsHalf>(sums[j % kStrips] + row / 2, a[j % kStrips] + 4 * (k + j / kStrips),
                                    b + j / kStrips * 2);
          }
        if (step == Own::kSteps - 1) release(stage);
      }
      if (step < Own::kSteps - 1) continue;
      previous = stage;
      if (++stage == ring.stages) stage = 0, parity ^= 1;
    }
  }
  if constexpr (Own::kByGroup) {
    AwaitGroups<0>();
#pragma unroll
    for (float& sum : sums[0]) Pin(sum);
  }
}

// For each 8 rows a lane has the sums of two rows for its first output, and then for its second.
template <bool kIsHalf, int kSums>
ON_DEVICE void StoreStrip(const ProductJob& job, const float (&sums)[kSums], int strip, int first_row) {
  const int lane = threadIdx.x % kLanes, own_row = first_row + lane % 4 * 2;
  if (job.gated.data) {
    const int input = strip * 8 + lane / 4;
    if (input >= job.gated.inputs) return;
    uint16_t* to = job.gated.At(own_row, input);
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const float value = Activate(job.gate, sums[i / 2 * 4 + i % 2]) * sums[i / 2 * 4 + i % 2 + 2];
      to[i / 2 * 512 + i % 2 * 8] = ToSixteenBits(kIsHalf, value);
    }
    return;
  }
  // Two lanes trade, so that each has neighbouring outputs to store at once.
  const int is_odd = lane / 4 % 2, output = OutputOf(strip, lane, is_odd) - is_odd;
  const int rows = output < job.stride ? job.rows.count - own_row : 0;
  float* to = job.parts + (static_cast<size_t>(blockIdx.z) * job.rows.count + own_row) * job.stride + output;
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const float low = sums[i / 2 * 4 + i % 2], high = sums[i / 2 * 4 + i % 2 + 2];
    const float other = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 4);
    if (const int row = i / 2 * 8 + i % 2; row < rows)
      *reinterpret_cast<float2*>(to + static_cast<size_t>(row) * job.stride) = {is_odd ? other : low,
                                                                                is_odd ? high : other};
  }
}

// Grid: [tiles of rows][runs of tiles of outputs][parts]. Each group takes a tile; the threads after them
// copy.
template <Format kFormat, int kRows, bool kIsHopper>
__global__ void __launch_bounds__((Tile<kFormat, kRows, kIsHopper>::kMostThreads), 1)
    ProductKernel(Pass pass) {
  if constexpr (HasPath(kIsHopper)) {
    using Own = Tile<kFormat, kRows, kIsHopper>;
    constexpr int kUnitStages = UnitSteps(kFormat) / Own::kSteps;
    __shared__ uint64_t barriers[2 * kMostStages];
    int expert = 0;
    if (kRows <= kMostExpertRows && pass.job.rows.experts) {
      AwaitEarlierKernels();  // the experts are chosen
      if ((expert = pass.job.rows.experts[blockIdx.x]) < 0) return;
    }
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0);  // so that it is known to be uniform
    const unsigned units = Steps(pass.job.weight) / UnitSteps(kFormat);
    const int first = blockIdx.z * units / gridDim.z, end = (blockIdx.z + 1) * units / gridDim.z;
    const Ring ring{DynamicShared(),     barriers,
                    pass.stages,         Own::kInputBytes + pass.groups * Own::kWeightBytes,
                    first * kUnitStages, (end - first) * kUnitStages};
    if (static_cast<int>(threadIdx.x) < ring.stages) {
      InitBarrier(ring.Full(threadIdx.x), Own::kCopyLanes);
      InitBarrier(ring.Empty(threadIdx.x), kTileStrips * pass.groups);
      if constexpr (kIsHopper) PublishBarriers();
    }
    __syncthreads();

    if (warp >= kTileStrips * pass.groups) {
      if constexpr (kRows == 256) GiveUpRegisters();
      if (threadIdx.x - kGroupThreads * pass.groups < Own::kCopyLanes)
        FillStages<kFormat, kRows, kIsHopper>(pass, ring, expert);
      return;
    }
    if constexpr (kRows == 256) TakeRegisters();
    AwaitEarlierKernels();
    LetNextKernelStart();
    constexpr int kStrips = Own::kStrips, kOwnRows = kRows / kStrips;
    const int first_strip = warp / kStrips * kStrips, first_row = warp % kStrips * kOwnRows;
    float sums[kStrips][kOwnRows / 2];
    MultiplyStages<kFormat, kRows, kIsHopper>(sums, ring, first_strip, first_row, pass.table);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      StoreStrip<kFormat == Format::kFloat16>(pass.job, sums[strip],
                                              blockIdx.y * pass.groups * kTileStrips + first_strip + strip,
                                              blockIdx.x * kRows + first_row);
  }
}

template <Format kFormat, int kRows, bool kIsHopper>
void MultiplyAs(const ProductJob& job, Device& device) {
  if constexpr (kRows < MostRows(kIsHopper)) {
    if (job.x.tile > kRows) return MultiplyAs<kFormat, 2 * kRows, kIsHopper>(job, device);
  }
  using Own = Tile<kFormat, kRows, kIsHopper>;
  const int row_tiles = CeilDiv(job.rows.count, kRows), tiles = Tiles(job.weight);
  auto waves = [&](int64_t runs) {
    return CeilDiv(runs * row_tiles * job.part_count, device.card().multiprocessors);
  };
  const int groups = kRows > 64 ? 2 : std::min<int64_t>(waves(tiles), Own::kMostGroups);
  const dim3 grid(row_tiles, CeilDiv(tiles, groups), job.part_count);
  // One block on a multiprocessor where that is possible. The budget is over half of its shared memory, so
  // that two never land on the same one, and leaves room for the small kernels that overlap with it.
  const int resident = kRows > 64 ? 1 : std::min<int64_t>(waves(grid.y), 4 / groups);
  const int budget = std::min((kRows > 64 ? 216 : 160) << 10, device.MostDynamicShared());
  const int stage_bytes = Own::kInputBytes + groups * Own::kWeightBytes;
  const int stages = std::clamp(budget / resident / stage_bytes, 2, kMostStages);
  device.Chain("a product", ProductKernel<kFormat, kRows, kIsHopper>, grid,
               kGroupThreads * groups + Own::kCopiers, Pass{job, stages, groups, TableOf(job.weight.format)},
               stages * stage_bytes);
}

}  // namespace

void Multiply(const ProductJob& job, Device& device) {
  WithStrips(job.weight.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    if constexpr (kFormat == Format::kFloat32) {
      MultiplyFloat32(job, device);
    } else if (device.card().is_hopper) {
      MultiplyAs<kFormat, FewestRows(true), true>(job, device);
    } else {
      MultiplyAs<kFormat, FewestRows(false), false>(job, device);
    }
  });
}

int PartsFor(const Matrix& weight) {
  constexpr int kWantedTiles = 256, kLeastSteps = 8;
  const int tiles = Tiles(weight) * std::min(weight.experts, 4);  // a row wakes several
  return std::clamp(std::min(kWantedTiles / tiles, Steps(weight) / kLeastSteps), 1, kMostParts);
}

Activations InputsFor(const Matrix& weight, const Rows& rows, int inputs, Scratch use, Device& device) {
  const Format type = IsInteger(weight.format) ? Format::kBfloat16 : weight.format;
  const bool is_hopper = device.card().is_hopper;
  int tile = type == Format::kFloat32 ? 1 : FewestRows(is_hopper);
  while (tile > 1 && tile < std::min(rows.experts ? rows.run : rows.count, MostRows(is_hopper))) tile *= 2;
  const int padded = Steps(weight) * kStepInputs;
  const size_t bytes = static_cast<size_t>(RoundUp(rows.count, tile)) * padded * Bits(type) / 8;
  return {device.Get<uint8_t>(use, bytes), type, tile, inputs, padded};
}

}  // namespace predictor::cuda
