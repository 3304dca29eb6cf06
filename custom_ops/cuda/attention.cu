// Attention on the tensor cores, for a float16 or int8 cache. A block reads each key once for all its pairs
// of a row and a query head.
#include <type_traits>

#include "cuda/attention.h"
#include "cuda/kernels.h"

namespace predictor::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMostItems = 65535;  // along a grid's second axis
static_assert(kItemPairs == kThreads / kLanes * 16, "a warp takes 16 pairs");

// The loop has no register to spare, so what follows from this is worked out where it is used, and not kept.
ON_DEVICE int FreshThread() {
  uint32_t thread = threadIdx.x;
  Pin(thread);
  return thread % kThreads;
}

// A stage is a tile's keys and then its values, in pieces of 16 bytes, swizzled against bank conflicts.
// Registers hold the sums of 128 values at most, so a larger head is cut into slices, each a block of its
// own.
//
// From an int8 cache, a piece's place gets its 8 codes and their scale. The thread that fetched them widens
// them there, so the rest of the kernel is the same.
template <int kHead, bool kIsInt8>
struct Stages {
  using Element = std::conditional_t<kIsInt8, int8_t, uint16_t>;
  static constexpr int kPieces = kHead / 8;
  static constexpr int kValues = kHead < 128 ? kHead : 128, kSlices = kHead / kValues;
  static constexpr int kCount = kHead > 256 ? 1 : 2;  // within a consumer card's 96 KiB
  static constexpr int kKeyBytes = kTileKeys * kHead * 2, kBytes = kKeyBytes + kTileKeys * kValues * 2;

  static ON_DEVICE int Of(unsigned start) { return start / kTileKeys % kCount; }
  static ON_DEVICE int Slice() { return blockIdx.z % kSlices; }
  static ON_DEVICE bool HasValues(int piece) { return kSlices == 1 || piece / (kValues / 8) == Slice(); }
  static ON_DEVICE uint32_t Key(int stage, int key, int piece) {
    return Shared(DynamicShared()) + stage * kBytes + key * kHead * 2 + (piece ^ key % 8) * 16;
  }
  static ON_DEVICE uint32_t Value(int stage, int key, int piece) {
    return Shared(DynamicShared()) + stage * kBytes + kKeyBytes + key * kValues * 2 + (piece ^ key % 8) * 16;
  }

  // The cache slot of the tile's first key if the others follow it, and otherwise -1.
  static ON_DEVICE int RunAt(const ItemJob& job, const Item& item, int start) {
    const bool is_run =
        min(start + kTileKeys, item.end) <= item.prefix && job.cache.block_tokens % kTileKeys == 0;
    return is_run ? job.InTable(item.table, start) : -1;
  }

  // What lies past the item's end or the head's is zeros, and is not read.
  static ON_DEVICE void Fetch(const ItemJob& job, const Item& item, int start, int run) {
    const int stage = Of(start), keys_left = item.end - start;
    const int thread = FreshThread(), piece = thread % kPieces,
              dim = piece * 8 < job.cache.dims ? piece * 8 : 0;
    const Element* keys = job.cache.Key<Element>(blockIdx.x, 0) + dim;
    auto copy = [&](int key, int cache_slot) {
      const Element* from = keys + static_cast<size_t>(cache_slot) * job.cache.dims;
      const int bytes = key < keys_left && dim == piece * 8 ? 16 : 0;
      auto copy_piece = [&](uint32_t to, size_t offset) {
        if constexpr (kIsInt8) {
          CopyFew<8>(to, from + offset, bytes / 2);
          CopyFew<4>(to + 8, job.cache.KeyScale(blockIdx.x, cache_slot) + offset / 4, bytes / 4);
        } else {
          CopySixteen(to, from + offset, bytes);
        }
      };
      copy_piece(Key(stage, key, piece), 0);
      if (HasValues(piece)) copy_piece(Value(stage, key, piece % (kValues / 8)), job.cache.value_offset);
    };
    const int first_key = thread / kPieces;
    if (run >= 0) {
#pragma unroll
      for (int key = 0; key < kTileKeys; key += kThreads / kPieces)
        copy(first_key + key, run + first_key + key);
    } else {
      // A lane finds two keys for its warp, so that all the look-ups are in flight at once.
      const int lane = thread % kLanes;
      const int low = job.CacheSlot(item, start + min(lane, keys_left - 1));
      const int high = job.CacheSlot(item, start + min(kLanes + lane, keys_left - 1));
#pragma unroll 1
      for (int key = first_key; key < kTileKeys; key += kThreads / kPieces)
        copy(key, __shfl_sync(kAllLanes, key < kLanes ? low : high, key % kLanes));
    }
  }

  // 0x6400 is 1024 in float16, whose last bit is worth 1.
  static ON_DEVICE void WidenPiece(uint32_t address) {
    uint4& piece = *reinterpret_cast<uint4*>(DynamicShared() + (address - Shared(DynamicShared())));
    const uint4 stored = piece;
    auto pair = [&](uint32_t codes) {
      const __half2 levels =
          __hsub2_rn(AsPair<__half2>((codes & 0x00ff00ff) | 0x64006400), AsPair<__half2>(0x64806480));
      return AsBits(__hmul2_rn(levels, AsPair<__half2>(stored.z)));
    };
    piece = {pair(stored.x), pair(stored.x >> 8), pair(stored.y), pair(stored.y >> 8)};
  }

  // Once this thread's copies of the tile have landed.
  static ON_DEVICE void Widen(int start) {
    const int thread = FreshThread(), piece = thread % kPieces;
#pragma unroll 1
    for (int key = thread / kPieces; key < kTileKeys; key += kThreads / kPieces) {
      WidenPiece(Key(Of(start), key, piece));
      if (HasValues(piece)) WidenPiece(Value(Of(start), key, piece % (kValues / 8)));
    }
  }
};

constexpr int kSplitBlocks = HasPath(true) ? 3 : 2;  // whose stages fit a multiprocessor

// Three blocks on a multiprocessor, or the widening of int8, leave too few registers for a head of 128, so
// this many of a lane's query registers wait in shared memory, after the stages.
constexpr int ParkedQueries(int head, bool is_whole, bool is_int8) {
  return head == 128 && (!is_whole || is_int8) ? 16 : 0;
}

// A lane has two pairs, `half` 0 and 1: the rows g and g + 8 of its warp's products.
template <int kHead, bool kIsInt8, bool kIsWhole, bool kMayCap = true>
__global__ void __launch_bounds__(kThreads, kIsWhole || kHead > 128   ? 1
                                            : kMayCap && kHead == 128 ? 2
                                                                      : kSplitBlocks)
    AttentionKernel(ItemJob job) {
  using Own = Stages<kHead, kIsInt8>;
  constexpr int kValues = Own::kValues;
  LetNextKernelStart();
  // Where registers are short, the item is read again from the cache.
  std::conditional_t<kIsWhole && kHead <= 128, const Item, const Item&> item = job.items[blockIdx.y];
  const int kv_head = blockIdx.x, lane = threadIdx.x % kLanes;
  auto pair_of = [](int thread, int half) {
    return blockIdx.z / Own::kSlices * kItemPairs + thread / kLanes * 16 + half * 8 + thread % kLanes / 4;
  };
  const bool is_idle =
      pair_of(threadIdx.x / kLanes * kLanes, 0) / job.sharing >= static_cast<unsigned>(item.rows);
  int length[2];
  const uint32_t* queries[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pair = pair_of(threadIdx.x, half), head = kv_head * job.sharing + pair % job.sharing;
    const size_t row = item.first_row + min(pair / job.sharing, item.rows - 1);
    length[half] = job.tokens[row].length;
    queries[half] =
        static_cast<const uint32_t*>(job.queries) + (row * job.heads + head) * (kHead / 2) + threadIdx.x % 4;
  }
  const int begin = item.begin, first_run = Own::RunAt(job, item, begin);
  AwaitEarlierKernels();  // keys and queries are written
  if constexpr (Own::kCount == 2) Own::Fetch(job, item, begin, first_run), CommitCopies();
  // A large head's queries are read again for each tile.
  constexpr int kHeld = kHead > 128 ? 8 : kHead / 4;
  uint32_t query[kHeld];
  auto load_queries = [&](int k) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) query[i] = queries[i % 2][k * 8 + i / 2 * 4];
  };
  if constexpr (kHead <= 128) load_queries(0);
  constexpr int kParked = ParkedQueries(kHead, kIsWhole, kIsInt8);
  uint4* parked = reinterpret_cast<uint4*>(DynamicShared() + Own::kCount * Own::kBytes) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kParked; i += 4)
    parked[i / 4 * kThreads] = {query[i], query[i + 1], query[i + 2], query[i + 3]};

  float sums[kValues / 2] = {}, merged[kValues / 2] = {};
  float largest[2] = {kLowestScore, kLowestScore}, total[2] = {};
  Merge merge[2];
  for (int start = item.begin; start < item.end; start += kTileKeys) {
    __syncthreads();  // the stage to be filled has been read
    if (const int next = start + (Own::kCount - 1) * kTileKeys; next < item.end)
      Own::Fetch(job, item, next, Own::RunAt(job, item, next));
    CommitCopies();
    AwaitCopies<Own::kCount - 1>();
    if constexpr (kIsInt8) Own::Widen(start);
    __syncthreads();  // every thread's copies have landed
    if (is_idle) continue;

    const int stage = Own::Of(start);
#pragma unroll
    for (int i = 0; i < kParked; i += 4) {
      const uint4 four = parked[i / 4 * kThreads];
      query[i] = four.x, query[i + 1] = four.y, query[i + 2] = four.z, query[i + 3] = four.w;
    }
    float scores[kTileKeys / 2] = {};
#pragma unroll(kHead > 128 ? 2 : kHead / 32)
    for (int k = 0; k < kHead / 16; k += 2) {
      if constexpr (kHead > 128) load_queries(k);
      const uint32_t* own = kHead > 128 ? query : query + 4 * k;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        uint32_t b[4];
        LoadMatrices(b, Own::Key(stage, n * 8 + lane % 8, 2 * k + lane / 8));
        WarpMultiply<true>(scores + 4 * n, own, b);
        WarpMultiply<true>(scores + 4 * n, own + 4, b + 2);
      }
    }
    if (kMayCap && job.soft_cap) {
#pragma unroll
      for (float& score : scores) score = job.Capped(score);
    }
    if (job.Hides(min(length[0], length[1]), start + kTileKeys - 1) ||
        job.Hides(max(length[0], length[1]), start)) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i)
        if (job.Hides(length[i / 2 % 2], start + i / 4 * 8 + lane % 4 * 2 + i % 2)) scores[i] = -INFINITY;
    }

    uint32_t weights[kTileKeys / 4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float next = largest[half];
#pragma unroll
      for (int n = 0; n < 8; ++n)
        next = fmaxf(next, fmaxf(scores[4 * n + 2 * half], scores[4 * n + 2 * half + 1]));
      next = fmaxf(next, __shfl_xor_sync(kAllLanes, next, 1));
      next = fmaxf(next, __shfl_xor_sync(kAllLanes, next, 2));
      const float kept = Exp2(largest[half] - next);
      largest[half] = next, total[half] *= kept;
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const float low = Exp2(scores[4 * n + 2 * half] - next),
                    high = Exp2(scores[4 * n + 2 * half + 1] - next);
        total[half] += low + high;
        weights[2 * n + half] = AsBits(__floats2half2_rn(low, high));
      }
#pragma unroll
      for (int i = 0; i < kValues / 4; ++i) sums[i / 2 * 4 + 2 * half + i % 2] *= kept;
    }
#pragma unroll
    for (int k = 0; k < 4; ++k)
#pragma unroll
      for (int n = 0; n < kValues / 8; n += 2) {
        uint32_t b[4];
        LoadTransposed(b, Own::Value(stage, k * 16 + lane % 16, n + lane / 16));
        WarpMultiply<true>(sums + 4 * n, weights + 4 * k, b);
        WarpMultiply<true>(sums + 4 * n + 4, weights + 4 * k, b + 2);
      }

    if constexpr (kIsWhole) {
      if (start + kTileKeys < item.end && !StartsSegment(start + kTileKeys)) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        merge[half].Take(largest[half], AcrossLanes<4>(total[half], Add{}));
        largest[half] = kLowestScore, total[half] = 0;
      }
#pragma unroll
      for (int i = 0; i < kValues / 2; ++i) merged[i] = merge[i / 2 % 2].Mix(merged[i], sums[i]), sums[i] = 0;
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (!kIsWhole) total[half] = AcrossLanes<4>(total[half], Add{});
    const int thread = FreshThread(), pair = pair_of(thread, half), row = pair / job.sharing;
    if (row >= item.rows) continue;
    const int head = kv_head * job.sharing + pair % job.sharing,
              first = Own::Slice() * kValues + thread % 4 * 2;
    const size_t partial = static_cast<size_t>(item.partial + row) * job.heads + head;
    if (!kIsWhole && first == 0) job.weights[partial] = {largest[half], total[half]};
    const float inverse = 1 / merge[half].total;
    // store(how far past `first`, the index of its two sums)
    auto for_each_pair = [&](const auto& store) {
#pragma unroll
      for (int n = 0; n < kValues / 8; ++n) store(n * 8, 4 * n + 2 * half);
    };
    if constexpr (!kIsWhole) {
      float* to = job.partials + partial * kHead + first;
      for_each_pair([&](int dim, int i) { *reinterpret_cast<float2*>(to + dim) = {sums[i], sums[i + 1]}; });
    } else if (job.head_dim == kHead &&
               job.out.type == Format::kBfloat16) {  // the usual case, without branches
      uint16_t* to = job.out.At(item.first_row + row, head * kHead + first);
      for_each_pair([&](int dim, int i) {
        *reinterpret_cast<uint32_t*>(to + job.out.Offset(dim)) =
            ToPair(false, merged[i] * inverse, merged[i + 1] * inverse);
      });
    } else {
      for_each_pair([&](int dim, int i) {
        if (first + dim >= job.head_dim) return;
        job.out.Store(item.first_row + row, head * job.head_dim + first + dim,
                      {merged[i] * inverse, merged[i + 1] * inverse});
      });
    }
  }
}

struct MergeJob {
  const SplitRow* rows;
  const float* partials;
  const float2* weights;
  int head_dim, kernel_head;
  Activations out;
};

// Grid: [split rows][heads][runs of values]; a thread takes one value.
__global__ void __launch_bounds__(kThreads, 5) MergeKernel(MergeJob job) {
  LetNextKernelStart();
  const SplitRow row = job.rows[blockIdx.x];
  const int dim = blockIdx.z * kThreads + threadIdx.x;
  const unsigned first = row.partial * gridDim.y + blockIdx.y, stride = row.stride * gridDim.y;
  AwaitEarlierKernels();
  if (dim >= job.head_dim) return;
  Merge merge;
  float sum = 0;
  constexpr int kAhead = 16;
  for (int done = 0; done < row.segments; done += kAhead) {
    float2 weights[kAhead] = {};
    float own[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const unsigned index = first + (done + i) * stride;
      if (done + i < row.segments)
        weights[i] = job.weights[index], own[i] = job.partials[index * job.kernel_head + dim];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      if (done + i < row.segments) merge.Take(weights[i].x, weights[i].y), sum = merge.Mix(sum, own[i]);
  }
  job.out.Store(row.row, blockIdx.y * job.head_dim + dim, {sum * (1 / merge.total)});
}

template <int kHead, bool kIsInt8>
void AttendAs(const ItemJob& job, int items, bool is_whole, Device& device) {
  if constexpr (kHead < kLargestHead) {
    if (job.head_dim > kHead) return AttendAs<2 * kHead, kIsInt8>(job, items, is_whole, device);
  }
  using Own = Stages<kHead, kIsInt8>;
  const dim3 grid(job.cache.kv_heads, items, CeilDiv(job.sharing, kItemPairs) * Own::kSlices);
  // The commonest kernel has no register for a soft cap.
  constexpr bool kMayCap = kHead != 128 || kIsInt8;
  const auto split =
      job.soft_cap ? AttentionKernel<kHead, kIsInt8, false> : AttentionKernel<kHead, kIsInt8, false, kMayCap>;
  device.Chain("attention", is_whole ? AttentionKernel<kHead, kIsInt8, true> : split, grid, kThreads, job,
               Own::kCount * Own::kBytes + 4 * kThreads * ParkedQueries(kHead, is_whole, kIsInt8));
}

}  // namespace

void Attend(const AttentionPass& pass, int layer, const Parts& qkv, const float* bias,
            const AttentionVariant& variant, const Activations& out, Device& device) {
  const StagedPlan& plan = pass.plan;
  const Schedule& schedule = *std::find_if(plan.schedules.begin(), plan.schedules.end(),
                                           [&](const Schedule& own) { return own.window == variant.window; });
  const int kernel_head = KernelHead(pass.head_dim);
  const size_t results = static_cast<size_t>(schedule.partials) * pass.heads;
  float* partials = device.Get<float>(Scratch::kPartials, results * (kernel_head + 2));
  const float soft_cap = variant.soft_cap * M_LOG2E;
  ItemJob job{nullptr,
              plan.tokens,
              plan.tables,
              plan.extras,
              Rotate(pass, layer, qkv, bias, variant, out, device),
              LayerOf(pass.cache, layer),
              pass.heads,
              pass.heads / pass.cache.kv_heads,
              pass.head_dim,
              static_cast<unsigned>(variant.window ? variant.window : INT32_MAX),
              soft_cap,
              soft_cap ? 1 / soft_cap : 0,
              partials,
              reinterpret_cast<float2*>(partials + results * kernel_head),
              out};
  for (bool is_whole : {true, false}) {
    const Range<Item>& items = is_whole ? schedule.whole : schedule.split;
    for (int first = 0; first < items.count; first += kMostItems) {
      job.items = items.data + first;
      const auto attend = pass.cache.format == Format::kInt8      ? AttendAs<64, true>
                          : pass.cache.format == Format::kFloat16 ? AttendAs<64, false>
                                                                  : AttendInFloat32;
      attend(job, std::min(items.count - first, kMostItems), is_whole, device);
    }
  }
  if (!schedule.split_rows.count) return;
  device.Chain("attention's merge", MergeKernel,
               dim3(schedule.split_rows.count, pass.heads, CeilDiv(pass.head_dim, kThreads)),
               std::min(kernel_head, kThreads),
               MergeJob{schedule.split_rows.data, partials, job.weights, pass.head_dim, kernel_head, out});
}

}  // namespace predictor::cuda
