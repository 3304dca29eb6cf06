// The columns of a state don't meet, so a warp takes four of them through all the steps of a sequence, in
// registers. Eight lanes share a column, each with every eighth key. A head's state is
// [four columns][key_dim][4], so that a warp's loads are whole lines.
//
// All that does not depend on the state is worked out before, for every step at once.
#include "cuda/numbers.h"
#include "cuda/recurrent.h"

namespace predictor::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kLanes;
constexpr int kWarpColumns = 4, kColumnLanes = kLanes / kWarpColumns, kTileColumns = kWarps * kWarpColumns;
static_assert(kStateColumns % kTileColumns == 0);
constexpr int kUsualKeys = 128;
constexpr int kOwnValues = 4;  // that a lane copies at once

// Padded with zeros, and in the order of SlotOf. A replayed step's query is zeros.
template <int kKeys>
struct alignas(16) Vectors {
  float key[kKeys], query[kKeys];
};

// Puts four of a lane's keys side by side, and the lanes' fours in different banks.
ON_DEVICE int SlotOf(int key) { return key / 32 * 32 + key % kColumnLanes * 4 + key % 32 / kColumnLanes; }

// What a tile of one value head needs of a step. A replayed step's values are its corrections.
struct alignas(16) TileInputs {
  float values[kTileColumns];
  float alpha, beta, key_dot_query;
};

template <int kKeys>
struct Pass {
  DeltaJob job;
  Vectors<kKeys>* vectors;  // [key head][step]
  TileInputs* inputs;       // [value head][tile][step]
  float* far_levels;        // [block][level - near_levels][a tile's state]
  int head_size, tiles;
  int near_levels;  // the first levels are in shared memory
};

// Grid: [steps x key heads / kWarps]. A warp takes a key head, and the value heads that have it.
template <int kKeys>
__global__ void __launch_bounds__(kThreads) DeltaInputsKernel(Pass<kKeys> pass) {
  LetNextKernelStart();
  const DeltaJob& job = pass.job;
  const DeltaLayer& layer = job.layer;
  const size_t step_count = job.recurrence.step_count;
  const unsigned groups = CeilDiv(layer.key_heads, kWarps), at = blockIdx.x / groups;
  const int key_head = blockIdx.x % groups * kWarps + threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const DeltaStep step = job.plan.steps[at];
  AwaitEarlierKernels();  // qkv and the gates are written
  if (key_head >= layer.key_heads) return;
  const bool has_row = step.row >= 0;
  const size_t row = max(step.row, 0);
  const float* queries = job.qkv + row * (2 * layer.Keys() + layer.Values());
  float* entry = step.entry < 0 ? nullptr : job.recurrence.log + step.entry * job.recurrence.entry_size;
  const float* keys = has_row ? queries + layer.Keys() : entry;  // in either, the values follow them

  constexpr int kOwn = kKeys / kLanes;
  const int first = key_head * layer.key_dim + lane;
  float key[kOwn], query[kOwn], key_squares = 0, query_squares = 0, dot = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const bool exists = i * kLanes + lane < layer.key_dim;
    key[i] = exists ? keys[first + i * kLanes] : 0;
    query[i] = exists && has_row ? queries[first + i * kLanes] : 0;
    key_squares = fmaf(key[i], key[i], key_squares), query_squares = fmaf(query[i], query[i], query_squares);
  }
  if (has_row) {
    const float key_factor = rsqrtf(AcrossLanes<kLanes>(key_squares, Add{}) + kUnitEpsilon);
    const float query_factor =
        rsqrtf((AcrossLanes<kLanes>(query_squares, Add{}) + kUnitEpsilon) * layer.key_dim);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) dot = fmaf(key[i] *= key_factor, query[i] *= query_factor, dot);
    dot = AcrossLanes<kLanes>(dot, Add{});
  }
  Vectors<kKeys>& vectors = pass.vectors[key_head * step_count + at];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    vectors.key[SlotOf(i * kLanes + lane)] = key[i], vectors.query[SlotOf(i * kLanes + lane)] = query[i];
    if (has_row && entry && i * kLanes + lane < layer.key_dim) entry[first + i * kLanes] = key[i];
  }

  const int sharers = layer.value_heads / layer.key_heads;
  for (int sharer = 0; sharer < sharers; ++sharer) {
    const int head = layer.is_tiled ? sharer * layer.key_heads + key_head : key_head * sharers + sharer;
    const int alpha_at = layer.Keys() + layer.Values() + head;
    const float* values = keys + layer.Keys() + head * layer.value_dim;
    float own[kOwnValues];
    auto load = [&](int column) {
#pragma unroll
      for (int i = 0; i < kOwnValues; ++i) own[i] = column + i < layer.value_dim ? values[column + i] : 0;
    };
    load(lane * kOwnValues);
    float alpha, beta = 0;
    if (has_row) {
      const float* gates = job.beta_alpha + row * 2 * layer.value_heads + head;
      const float a = gates[layer.value_heads] + layer.dt_bias[head];
      alpha = expf(Clamp(layer.decay[head] * (a > 20 ? a : log1pf(expf(a))), -80.0f, 80.0f));
      beta = TimesSigmoid(1, gates[0]);
      if (entry && lane == 0) entry[alpha_at] = alpha;
    } else {
      alpha = entry[alpha_at];
    }
    for (int column = lane * kOwnValues; column < pass.tiles * kTileColumns;
         load(column += kLanes * kOwnValues)) {
      TileInputs& tile = pass.inputs[(head * pass.tiles + column / kTileColumns) * step_count + at];
      StoreFour<true>(tile.values + column % kTileColumns, own, 4);
      if (column % kTileColumns == 0) tile.alpha = alpha, tile.beta = beta, tile.key_dot_query = dot;
    }
  }
}

// Some steps' inputs in shared memory. One stage is fetched while the other is used.
template <int kKeys>
struct Stage {
  static constexpr int kSteps = 1024 / kKeys;

  Vectors<kKeys> vectors[kSteps];
  TileInputs inputs[kSteps];
  DeltaStep steps[kSteps];
};

template <typename T>
ON_DEVICE void Fetch(T* to, const T* from, int count) {
  for (int at = 16 * threadIdx.x; at < count * static_cast<int>(sizeof(T)); at += 16 * kThreads)
    CopySixteen(Shared(to) + at, reinterpret_cast<const uint8_t*>(from) + at);
}

// As nearly all of a prompt's steps are.
ON_DEVICE bool IsStraight(const DeltaStep& step) {
  return step.row >= 0 && step.entry < 0 && step.before == kRegisters && step.after == kRegisters;
}

// Of the column and a vector. All of the column's lanes get it.
template <int kOwn>
ON_DEVICE float Dot(const float (&state)[kOwn], const float (&vector)[kOwn]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) sums[i % 4] = fmaf(state[i], vector[i], sums[i % 4]);
  return AcrossLanes<kLanes, kWarpColumns>((sums[0] + sums[1]) + (sums[2] + sums[3]), Add{});
}

// Grid: [sequences x value heads x tiles]. A thread reads no state but what it wrote itself.
template <int kKeys>
__global__ void __launch_bounds__(kThreads, kKeys == kUsualKeys ? 5 : 1) DeltaRuleKernel(Pass<kKeys> pass) {
  LetNextKernelStart();
  constexpr int kOwn = kKeys / kColumnLanes, kSteps = Stage<kKeys>::kSteps;
  const DeltaJob& job = pass.job;
  const DeltaLayer& layer = job.layer;
  const int head_tiles = layer.value_heads * pass.tiles, sequence = blockIdx.x / head_tiles;
  const int head_tile = blockIdx.x % head_tiles, head = head_tile / pass.tiles, tile = head_tile % pass.tiles;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, part = lane / kWarpColumns;
  const int in_tile = warp * kWarpColumns + lane % kWarpColumns, column = tile * kTileColumns + in_tile;
  const int first = job.plan.starts[sequence], end = job.plan.starts[sequence + 1];
  auto* stages = reinterpret_cast<Stage<kKeys>*>(DynamicShared());

  const int tile_size = layer.key_dim * kTileColumns,
            own_keys = (layer.key_dim + kColumnLanes - 1 - part) / kColumnLanes;
  const size_t in_frame = static_cast<size_t>(head) * pass.head_size + tile * tile_size;
  auto find = [&](int place) {
    const int level = LevelOf(place), far = job.plan.levels - pass.near_levels;
    float* start = place >= 0 ? job.recurrence.Frame(place) + in_frame
                   : level < pass.near_levels
                       ? reinterpret_cast<float*>(stages + 2) + level * tile_size
                       : pass.far_levels +
                             (static_cast<size_t>(blockIdx.x) * far + level - pass.near_levels) * tile_size;
    return start + warp * kWarpColumns * layer.key_dim + lane;
  };
  float state[kOwn];
  auto load = [&](int place) {
    const float* from = place == kNowhere ? nullptr : find(place);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) state[i] = from && i < own_keys ? from[i * kLanes] : 0;
  };
  const size_t step_count = job.recurrence.step_count;
  const Vectors<kKeys>* vectors = pass.vectors + layer.KeyHead(head) * step_count;
  auto fetch = [&](Stage<kKeys>& stage, int at) {
    const int count = min(kSteps, end - at);
    Fetch(stage.vectors, vectors + at, count);
    Fetch(stage.inputs, pass.inputs + head_tile * step_count + at, count);
    Fetch(stage.steps, job.plan.steps + at, count);
    CommitCopies();
  };

  const bool writes = part == 0 && column < layer.value_dim;
  const int in_values = head * layer.value_dim + column;
  auto take = [&](const Stage<kKeys>& stage, int at, const DeltaStep step, bool has_row) {
    const TileInputs& inputs = stage.inputs[at];
    const float alpha = inputs.alpha;
    float key[kOwn], query[kOwn], correction = inputs.values[in_tile];
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      LoadFour<true>(key + i, stage.vectors[at].key + i * kColumnLanes + 4 * part, 4);
      LoadFour<true>(query + i, stage.vectors[at].query + i * kColumnLanes + 4 * part, 4);
    }
    if (step.before != kRegisters) load(step.before);
    // From the state before the token, so that the two sums don't wait for each other, and a leaf needs no
    // update: the correction is d = beta (v - alpha S^T k), and the output alpha S^T q + (k . q) d.
    if (has_row) {
      const float by_key = Dot(state, key), by_query = Dot(state, query);
      correction = fmaf(-alpha, by_key, correction) * inputs.beta;
      const float output = fmaf(correction, inputs.key_dot_query, alpha * by_query);
      if (writes) job.out[static_cast<size_t>(step.row) * layer.Values() + in_values] = output;
      if (writes && step.entry >= 0)
        job.recurrence.log[step.entry * job.recurrence.entry_size + layer.Keys() + in_values] = correction;
    }
    if (step.after == kNowhere) return;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) state[i] = fmaf(key[i], correction, alpha * state[i]);
    if (step.after == kRegisters) return;
    float* to = find(step.after);
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      if (i < own_keys) to[i * kLanes] = state[i];
  };

  load(job.plan.steps[first].before);
  AwaitEarlierKernels();  // the inputs are prepared
  fetch(stages[0], first);
  for (int start = first, turn = 0; start < end; start += kSteps, turn ^= 1) {
    const Stage<kKeys>& stage = stages[turn];
    const int count = min(kSteps, end - start);
    AwaitCopies<0>();
    // A thread looks at the step that it fetched. After the barrier this stage has landed, and the other has
    // been read.
    const int straight =
        __syncthreads_count(static_cast<int>(threadIdx.x) < count && IsStraight(stage.steps[threadIdx.x]));
    if (start + kSteps < end) fetch(stages[turn ^ 1], start + kSteps);
    if (kKeys == kUsualKeys && straight == kSteps) {
      // With no branch between steps, one's loads and output are worked on while the next waits for its sum.
#pragma unroll
      for (int at = 0; at < kSteps; ++at)
        take(stage, at, {stage.steps[at].row, -1, kRegisters, kRegisters}, true);
      continue;
    }
#pragma unroll 1
    for (int at = 0; at < count; ++at) {
      DeltaStep step = stage.steps[at];
      if (start + at == first) step.before = kRegisters;
      take(stage, at, step, step.row >= 0);
    }
  }
}

template <int kKeys>
void RunWith(const DeltaJob& job, Device& device) {
  const DeltaLayer& layer = job.layer;
  const int tiles = CeilDiv(layer.value_dim, kTileColumns),
            tile_bytes = layer.key_dim * kTileColumns * sizeof(float);
  const int near_levels = std::min(job.plan.levels, kModestSharedBytes / tile_bytes);
  const size_t steps = job.recurrence.step_count, head_tiles = layer.value_heads * tiles;
  const size_t blocks = job.plan.sequences * head_tiles;
  const size_t vector_bytes = steps * layer.key_heads * sizeof(Vectors<kKeys>);
  const size_t input_bytes = steps * head_tiles * sizeof(TileInputs);
  uint8_t* memory =
      device.Get<uint8_t>(Scratch::kRecurrent,
                          vector_bytes + input_bytes + blocks * (job.plan.levels - near_levels) * tile_bytes);
  const Pass<kKeys> pass{job,
                         reinterpret_cast<Vectors<kKeys>*>(memory),
                         reinterpret_cast<TileInputs*>(memory + vector_bytes),
                         reinterpret_cast<float*>(memory + vector_bytes + input_bytes),
                         layer.HeadSize(),
                         tiles,
                         near_levels};
  device.Chain("the delta rule's inputs", DeltaInputsKernel<kKeys>,
               dim3(steps * CeilDiv(layer.key_heads, kWarps)), kThreads, pass);
  device.Chain("the delta rule", DeltaRuleKernel<kKeys>, dim3(blocks), kThreads, pass,
               2 * sizeof(Stage<kKeys>) + near_levels * tile_bytes);
}

}  // namespace

void RunDeltaRule(const DeltaJob& job, Device& device) {
  job.layer.key_dim <= kUsualKeys ? RunWith<kUsualKeys>(job, device) : RunWith<kLargestHead>(job, device);
}

}  // namespace predictor::cuda
