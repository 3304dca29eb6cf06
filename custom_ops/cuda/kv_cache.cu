#include "cuda/kernels.h"
#include "cuda/kv_cache.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 128, kHeadLanes = 16, kRunPairs = 4 * kHeadLanes;

struct AngleJob {
  const Token* tokens;
  Rope rope;
  int pairs;
  float* rotations;
  Token* in_order;
};

// Grid: [rows].
__global__ void __launch_bounds__(kThreads) AngleKernel(AngleJob job) {
  if (job.in_order && threadIdx.x == 0) job.in_order[blockIdx.x].cache_slot = blockIdx.x;
  float* to = job.rotations + 2 * static_cast<size_t>(blockIdx.x) * job.pairs;
  for (int pair = threadIdx.x; pair < job.pairs; pair += kThreads) {
    const float angle = job.rope.Angle(job.tokens[blockIdx.x].position, pair);
    const float magnitude = job.rope.Magnitude(pair);
    float sin, cos;
    sincosf(angle, &sin, &cos);
    to[pair] = cos * magnitude, to[job.pairs + pair] = sin * magnitude;
  }
}

struct RotateJob {
  Parts qkv;
  const float *bias, *rotations;
  AttentionVariant variant;
  const Token* tokens;
  LayerCache cache;
  void* queries;
  int heads, head_dim;
  float query_scale;
  Activations cleared;
};

// Grid: [rows][runs of 8 heads: queries, keys, then values][runs of 64 pairs]. A thread takes four pairs.
template <typename T, bool kIsAligned>
__global__ void __launch_bounds__(kThreads, kIsAligned ? 6 : 4) RotateKernel(RotateJob job) {
  LetNextKernelStart();
  const int row = blockIdx.x, head = blockIdx.y * (kThreads / kHeadLanes) + threadIdx.x / kHeadLanes;
  const int lane = threadIdx.x % kHeadLanes, first = blockIdx.z * kRunPairs + 4 * lane,
            pairs = job.head_dim / 2;
  const int kv_heads = job.cache.kv_heads, kv_head = head - job.heads;
  const bool is_query = kv_head < 0, is_value = kv_head >= kv_heads, is_head = kv_head < 2 * kv_heads;
  const bool is_real = is_head && first < pairs;
  const int width = is_query ? KernelHead(job.head_dim) : job.cache.dims;
  T* to = is_query ? static_cast<T*>(job.queries) + (static_cast<size_t>(row) * job.heads + head) * width
                   : job.cache.Key<T>(kv_head - is_value * kv_heads, job.tokens[row].cache_slot) +
                         is_value * job.cache.value_offset;
  // Both halves of a head: a pair is x[0][i] and x[1][i].
  auto load = [&](float (&x)[2][4], const float* from, int pair) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      LoadFour<kIsAligned>(x[half], from + half * pairs + pair, pairs - pair);
  };
  auto read = [&](float (&x)[2][4], int pair) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      job.qkv.Sum<kIsAligned>(x[half], row, head * job.head_dim + half * pairs + pair, pairs - pair);
    if (!job.bias) return;
    float bias[2][4];
    load(bias, job.bias + head * job.head_dim, pair);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i / 4][i % 4] += bias[i / 4][i % 4];
  };
  float rotation[2][4] = {{1, 1, 1, 1}, {}}, x[2][4] = {};
  if (is_real && !is_value) load(rotation, job.rotations + static_cast<size_t>(row) * job.head_dim, first);
  AwaitEarlierKernels();  // the product has ended
  if (is_real) read(x, first);

  if (job.variant.query_norm || job.variant.key_norm) {
    const float* norm = is_query ? job.variant.query_norm : is_value ? nullptr : job.variant.key_norm;
    float squares = 0, other[2][4];
#pragma unroll 1
    for (int pair = 4 * lane; norm && pair < pairs; pair += kRunPairs) {
      if (pair != first) read(other, pair);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = pair == first ? x[i / 4][i % 4] : other[i / 4][i % 4];
        squares += value * value;
      }
    }
    const float factor = rsqrtf(AcrossLanes<kHeadLanes>(squares, Add{}) / job.head_dim + job.variant.epsilon);
    if (norm && is_real) {
      load(other, norm, first);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i / 4][i % 4] *= factor * other[i / 4][i % 4];
    }
  }

  if (is_real) {
    const float scale = is_query ? job.query_scale : 1;
    float low[4], high[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low[i] = (x[0][i] * rotation[0][i] - x[1][i] * rotation[1][i]) * scale;
      high[i] = (x[1][i] * rotation[0][i] + x[0][i] * rotation[1][i]) * scale;
    }
    StoreFour<kIsAligned>(to + first, low, pairs - first);
    StoreFour<kIsAligned>(to + pairs + first, high, pairs - first);
  }
  if (blockIdx.z) return;
#pragma unroll 1
  for (int dim = job.head_dim + lane; is_head && dim < width; dim += kHeadLanes) to[dim] = 0;
  if (blockIdx.y == 0) job.cleared.ClearPadding(row);
}

struct RoundJob {
  const Token* tokens;
  LayerCache from, to;  // the pass's rows in float16, and the cache
};

// A warp rounds one key or value to int8. Grid: [rows][pairs of KV heads].
__global__ void __launch_bounds__(kThreads) RoundKernel(RoundJob job) {
  LetNextKernelStart();
  const int row = blockIdx.x, lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int head = 2 * blockIdx.y + warp / 2, is_value = warp % 2, slot = job.tokens[row].cache_slot;
  AwaitEarlierKernels();  // the rows are rotated
  if (head >= job.to.kv_heads) return;
  const uint16_t* from = job.from.Key<uint16_t>(head, row) + is_value * job.from.value_offset;
  float largest = 0, poison = 0;  // rounding would hide a NaN, so the scale carries it on
  for (int dim = lane; dim < job.to.dims; dim += kLanes) {
    const float value = FromSixteenBits(true, from[dim]);
    largest = fmaxf(largest, fabsf(value)), poison += value * 0;
  }
  const float unrounded = AcrossLanes<kLanes>(largest, Larger{}) / 127 + AcrossLanes<kLanes>(poison, Add{});
  const uint32_t scales = ToPair(true, unrounded, unrounded);
  const float scale = FromSixteenBits(true, scales), inverse = scale > 0 ? 1 / scale : 0;
  if (lane == 0) job.to.KeyScale(head, slot)[is_value * job.to.value_offset / 4] = scales;
  uint32_t* to = reinterpret_cast<uint32_t*>(job.to.Key<int8_t>(head, slot) + is_value * job.to.value_offset);
  for (int word = lane; word < job.to.dims / 4; word += kLanes) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float level = Clamp(FromSixteenBits(true, from[4 * word + i]) * inverse, -127.0f, 127.0f);
      codes |= static_cast<uint32_t>(__float2int_rn(level) + 128) << (i % 2 * 16 + i / 2 * 8);
    }
    to[word] = codes;
  }
}

struct MovePass {
  LayerCache cache;  // the first layer's; the others' heads follow its own
  const Move* moves;
  int count;
};

// One thread makes all the moves of its element, so they stay in order. Grid: [layers * KV heads][keys,
// values].
template <typename T>
__global__ void __launch_bounds__(kThreads) MoveKernel(MovePass pass) {
  for (int dim = threadIdx.x; dim < pass.cache.dims; dim += kThreads) {
    const size_t at = blockIdx.y * pass.cache.value_offset + dim;
    for (const Move* move = pass.moves; move != pass.moves + pass.count; ++move)
      pass.cache.Key<T>(blockIdx.x, move->to)[at] = pass.cache.Key<T>(blockIdx.x, move->from)[at];
  }
  if (sizeof(T) > 1 || threadIdx.x) return;
  uint32_t* scales = pass.cache.KeyScale(blockIdx.x, 0) + blockIdx.y * pass.cache.value_offset / 4;
  for (const Move* move = pass.moves; move != pass.moves + pass.count; ++move)
    scales[move->to] = scales[move->from];
}

template <typename T>
auto RotateKernelFor(bool is_aligned) {
  return is_aligned ? RotateKernel<T, true> : RotateKernel<T, false>;
}

}  // namespace

AttentionPass BeginAttention(const program::Attention& like, std::vector<int> windows, int copy,
                             Device& device) {
  const int rows = like.plan.row_count;
  float* rotations = device.Get<float>(Scratch::kRotations, static_cast<size_t>(rows) * like.head_dim, copy);
  Token* in_order =
      like.cache.format == Format::kInt8 ? device.Get<Token>(Scratch::kTokensInOrder, rows, copy) : nullptr;
  const StagedPlan plan = StagePlan(like.plan, like.cache, like.heads, std::move(windows), copy, device);
  device.Launch("RoPE", AngleKernel, dim3(rows), kThreads,
                AngleJob{plan.tokens, like.rope, like.head_dim / 2, rotations, in_order});
  return {plan, like.cache, like.heads, like.head_dim, rotations, in_order};
}

const void* Rotate(const AttentionPass& pass, int layer, const Parts& qkv, const float* bias,
                   const AttentionVariant& variant, const Activations& cleared, Device& device) {
  const int rows = pass.plan.rows, head_dim = pass.head_dim;
  const size_t values = static_cast<size_t>(rows) * pass.heads * KernelHead(head_dim);
  const bool is_wide = pass.cache.format == Format::kFloat32, is_int8 = pass.cache.format == Format::kInt8;
  void* queries = device.Get<uint8_t>(Scratch::kQueries, values * (is_wide ? 4 : 2));
  const float scale = M_LOG2E * variant.scale;
  const LayerCache cache = LayerOf(pass.cache, layer);
  RotateJob job{qkv,     bias,       pass.rotations, variant, pass.plan.tokens, cache,
                queries, pass.heads, head_dim,       scale,   cleared};
  if (is_int8) {  // a scale needs the whole head, which may span several blocks
    job.tokens = pass.in_order;
    job.cache.value_offset = static_cast<size_t>(rows) * cache.dims;
    job.cache.data =
        device.Get<uint16_t>(Scratch::kUnroundedKeys, 2 * job.cache.value_offset * cache.kv_heads);
  }
  const bool is_aligned =
      head_dim % 8 == 0 && AreAligned(qkv.data, bias, variant.query_norm, variant.key_norm);
  const dim3 grid(rows, CeilDiv(pass.heads + 2 * pass.cache.kv_heads, kThreads / kHeadLanes),
                  CeilDiv(head_dim / 2, kRunPairs));
  device.Chain("the cache write",
               is_wide ? RotateKernelFor<float>(is_aligned) : RotateKernelFor<uint16_t>(is_aligned), grid,
               kThreads, job);
  if (is_int8) {
    device.Chain("the cache's rounding", RoundKernel, dim3(rows, CeilDiv(cache.kv_heads, 2)), kThreads,
                 RoundJob{pass.plan.tokens, job.cache, cache});
  }
  return queries;
}

void MoveSlots(const MoveJob& job, Device& device) {
  const auto [moves] = device.Stage(HostSpan<Move>{job.moves, static_cast<size_t>(job.count)});
  const MovePass pass{LayerOf(job.cache, 0), moves, job.count};
  job.cache.WithElement([&](auto element) {
    device.Launch("a move", MoveKernel<decltype(element)>, dim3(job.cache.layers * job.cache.kv_heads, 2),
                  kThreads, pass);
  });
}

}  // namespace predictor::cuda
