// Paged attention over chains and trees, the cache write, and the move of an accepted path.
//
// Pages are those of common/cache_layout.h, but keys are [head size / 8][16 tokens][8], for wide loads.
// A row's logical positions are cut into chunks of a fixed size, which are merged in order by an online
// softmax. So a result depends neither on the other rows nor on which slots hold the row's ancestors.
// A sliding window leaves the chunks where they are: those before it are skipped, and its first is cut short.
#include "cuda/kernels.h"
#include "cuda/numbers.h"

namespace predictor::cuda {
namespace {

constexpr int kChunk = 128;  // also the threads of a block
constexpr int kPiece = 8;    // values in one load
// A partial result is the weighted sum of a chunk's values, then its largest score and its total weight.
constexpr int kPartialTail = 2;
static_assert(kLargestHead / kPiece <= kChunk, "each piece of a value needs a thread");

struct Pass {
  AttentionJob job;
  float* queries;   // [rows][heads][padded head size], rotated and scaled
  float* partials;  // [rows from first_row][heads][chunks][padded head size + kPartialTail]
  int first_row, chunks;

  __device__ float* Query(int row, int head) const {
    return queries + (static_cast<size_t>(row) * job.heads + head) * job.cache.padded_dim;
  }

  // Of the row and head that this block works on.
  __device__ float* Partial(int chunk) const {
    const size_t query = static_cast<size_t>(blockIdx.x) * job.heads + blockIdx.y;
    return partials + (query * chunks + chunk) * (job.cache.padded_dim + kPartialTail);
  }
};

__device__ __forceinline__ int KeyIndex(int slot, int dim) {
  return (dim / kPiece * kPageTokens + slot % kPageTokens) * kPiece + dim % kPiece;
}

__device__ __forceinline__ int ValueIndex(const Cache& cache, int slot, int dim) {
  return cache.ValueOffset() + slot % kPageTokens * cache.padded_dim + dim;
}

template <typename T>
__device__ __forceinline__ T ToCached(float value) {
  if constexpr (sizeof(T) == 2) {
    return static_cast<T>(ToHalf(value));
  } else {
    return value;
  }
}

// Grid: [rows][query heads, then KV heads].
template <typename T>
__global__ void __launch_bounds__(kChunk) RotateKernel(Pass pass) {
  const AttentionJob& job = pass.job;
  const Cache& cache = job.cache;
  const Row row = job.staged.plan.rows[blockIdx.x];
  const int head = blockIdx.y, half = job.head_dim / 2;
  const float* from =
      job.qkv + (static_cast<size_t>(blockIdx.x) * (job.heads + 2 * cache.kv_heads) + head) * job.head_dim;
  const float* norm = head < job.heads ? job.variant.query_norm : job.variant.key_norm;
  float factor = 1;
  if (norm) {
    float squares = 0;
    for (int dim = threadIdx.x; dim < job.head_dim; dim += kChunk)
      squares = fmaf(from[dim], from[dim], squares);
    factor = 1 / sqrtf(AcrossBlock<kChunk>(squares, Add{}) / job.head_dim + job.variant.epsilon);
  }
  auto normed = [&](int dim) { return norm ? from[dim] * factor * norm[dim] : from[dim]; };
  for (int dim = threadIdx.x; dim < cache.padded_dim; dim += kChunk) {
    float rotated = 0;
    if (dim < job.head_dim) {
      const float angle = static_cast<float>(row.position) * job.frequencies[dim % half];
      rotated =
          normed(dim) * cosf(angle) + (dim < half ? -normed(dim + half) : normed(dim - half)) * sinf(angle);
    }
    if (head < job.heads) {
      pass.Query(blockIdx.x, head)[dim] = rotated / sqrtf(static_cast<float>(job.head_dim));
      continue;
    }
    T* page = cache.Page<T>(job.staged.plan.Table(row), job.layer, head - job.heads, row.slot);
    page[KeyIndex(row.slot, dim)] = ToCached<T>(rotated);
    page[ValueIndex(cache, row.slot, dim)] =
        ToCached<T>(dim < job.head_dim ? from[cache.kv_heads * job.head_dim + dim] : 0);
  }
}

// A thread scores one position, then adds one piece of some positions' values. Grid: [rows][heads][chunks
// from the row's first].
template <typename T>
__global__ void __launch_bounds__(kChunk) AttendKernel(Pass pass) {
  __shared__ float weights[kChunk], sums[kChunk * kPiece];
  __shared__ const T* values[kChunk];
  const AttentionJob& job = pass.job;
  const Plan& plan = job.staged.plan;
  const Row row = plan.rows[pass.first_row + blockIdx.x];
  const int thread = threadIdx.x, dims = job.cache.padded_dim, start = row.First(job.variant.window);
  const int edge = (start / kChunk + blockIdx.z) * kChunk, first = blockIdx.z ? edge : start;
  const int count = min(edge + kChunk, row.Length()) - first;
  if (count <= 0) return;

  float score = -INFINITY, eight[kPiece];
  if (thread < count) {
    const int position = first + thread, kv_head = blockIdx.y / (job.heads / job.cache.kv_heads);
    const int slot = position < row.prefix ? position : plan.extras[row.extra_start + position - row.prefix];
    const T* page = job.cache.Page<T>(plan.Table(row), job.layer, kv_head, slot);
    const float* query = pass.Query(pass.first_row + blockIdx.x, blockIdx.y);
    values[thread] = page + ValueIndex(job.cache, slot, 0);
    score = 0;
#pragma unroll 4
    for (int dim = 0; dim < dims; dim += kPiece) {
      float own[kPiece];
      LoadEight(own, query + dim);
      LoadEight(eight, page + KeyIndex(slot, dim));
#pragma unroll
      for (int i = 0; i < kPiece; ++i) score = fmaf(own[i], eight[i], score);
    }
  }
  const float largest = AcrossBlock<kChunk>(fmaxf(score, -INFINITY), Larger{});
  weights[thread] = expf(score - largest);
  const float total = AcrossBlock<kChunk>(weights[thread], Add{});

  const int pieces = dims / kPiece, slices = kChunk / pieces;
  float sum[kPiece] = {};
#pragma unroll 4
  for (int position = thread / pieces < slices ? thread / pieces : count; position < count;
       position += slices) {
    LoadEight(eight, values[position] + thread % pieces * kPiece);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sum[i] = fmaf(weights[position], eight[i], sum[i]);
  }
#pragma unroll
  for (int i = 0; i < kPiece; ++i) sums[thread * kPiece + i] = sum[i];
  __syncthreads();  // every slice's sums are written
  float* partial = pass.Partial(blockIdx.z);
  for (int dim = thread; dim < dims; dim += kChunk) {
    float value = 0;
    for (int slice = 0; slice < slices; ++slice) value += sums[slice * dims + dim];
    partial[dim] = value;
  }
  if (thread == 0) partial[dims] = largest, partial[dims + 1] = total;
}

// Grid: [rows][heads].
__global__ void __launch_bounds__(kChunk) MergeKernel(Pass pass) {
  const AttentionJob& job = pass.job;
  const size_t row = pass.first_row + blockIdx.x;
  const Row own = job.staged.plan.rows[row];
  const int chunks = CeilDiv(own.Length(), kChunk) - own.First(job.variant.window) / kChunk;
  const int dims = job.cache.padded_dim;
  for (int dim = threadIdx.x; dim < job.head_dim; dim += kChunk) {
    float largest = -INFINITY, total = 0, sum = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const float* partial = pass.Partial(chunk);
      const float next = fmaxf(largest, partial[dims]);
      const float kept = expf(largest - next), added = expf(partial[dims] - next);
      total = total * kept + partial[dims + 1] * added;
      sum = sum * kept + partial[dim] * added;
      largest = next;
    }
    job.out[(row * job.heads + blockIdx.y) * job.head_dim + dim] = sum / total;
  }
}

// One thread makes all the moves of its element, so they stay in order. Grid: [layers][KV heads].
template <typename T>
__global__ void __launch_bounds__(kChunk) MoveKernel(MoveJob job) {
  const Cache& cache = job.cache;
  for (int dim = threadIdx.x; dim < cache.padded_dim; dim += kChunk) {
    for (int index = 0; index < job.count; ++index) {
      const Move move = job.moves[index];
      const int32_t from_block = move.from / cache.BlockTokens(), to_block = move.to / cache.BlockTokens();
      const T* from = cache.Page<T>(&from_block, blockIdx.x, blockIdx.y, move.from % cache.BlockTokens());
      T* to = cache.Page<T>(&to_block, blockIdx.x, blockIdx.y, move.to % cache.BlockTokens());
      to[KeyIndex(move.to, dim)] = from[KeyIndex(move.from, dim)];
      to[ValueIndex(cache, move.to, dim)] = from[ValueIndex(cache, move.from, dim)];
    }
  }
}

template <typename T>
void AttentionIn(const AttentionJob& job, Device& device) {
  const int rows = job.staged.plan.row_count, window = job.variant.window;
  int chunks = CeilDiv(job.staged.longest_row, kChunk);
  if (window) chunks = std::min(chunks, window / kChunk + 2);
  const size_t row_floats = static_cast<size_t>(job.heads) * chunks * (job.cache.padded_dim + kPartialTail);
  // Rows go in turns, so that scratch memory does not grow with rows times context.
  const int turn =
      static_cast<int>(std::clamp<size_t>(Device::kUsualBytes / sizeof(float) / row_floats, 1, rows));
  Pass pass{
      job, device.Get<float>(Scratch::kQueries, static_cast<size_t>(rows) * job.heads * job.cache.padded_dim),
      device.Get<float>(Scratch::kPartials, turn * row_floats), 0, chunks};
  device.Launch("the cache write", RotateKernel<T>, dim3(rows, job.heads + job.cache.kv_heads), kChunk, pass);
  for (; pass.first_row < rows; pass.first_row += turn) {
    const int count = std::min(turn, rows - pass.first_row);
    device.Launch("attention", AttendKernel<T>, dim3(count, job.heads, chunks), kChunk, pass);
    device.Launch("attention's merge", MergeKernel, dim3(count, job.heads), kChunk, pass);
  }
}

}  // namespace

StagedPlan StagePlan(const Plan& host, int sequences, int extra_count, Device& device) {
  StagedPlan staged{host, 0};
  for (int row = 0; row < host.row_count; ++row)
    staged.longest_row = std::max(staged.longest_row, host.rows[row].Length());
  std::tie(staged.plan.rows, staged.plan.tables, staged.plan.extras) =
      device.Stage(HostSpan<Row>{host.rows, static_cast<size_t>(host.row_count)},
                   HostSpan<int32_t>{host.tables, static_cast<size_t>(sequences) * host.table_width},
                   HostSpan<int32_t>{host.extras, static_cast<size_t>(extra_count)});
  return staged;
}

void Attention(const AttentionJob& job, Device& device) {
  if (job.cache.is_half) return AttentionIn<uint16_t>(job, device);
  AttentionIn<float>(job, device);
}

void MoveSlots(MoveJob job, Device& device) {
  std::tie(job.moves) = device.Stage(HostSpan<Move>{job.moves, static_cast<size_t>(job.count)});
  const dim3 grid(job.cache.layers, job.cache.kv_heads);
  if (job.cache.is_half) return device.Launch("a move", MoveKernel<uint16_t>, grid, kChunk, job);
  device.Launch("a move", MoveKernel<float>, grid, kChunk, job);
}

}  // namespace predictor::cuda
