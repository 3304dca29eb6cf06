// Which rows share which keys. The host works it out once for a pass.
//
// Logical positions are cut into segments at fixed places. Within one, tiles of 64 keys go through an online
// softmax; then the segments are merged in order. A masked key adds an exact zero. So a row has the same bits
// in prefill, plain decoding, a chain or a tree, and wherever its ancestors are stored.
#pragma once

#include <vector>

#include "common/cache_layout.h"
#include "cuda/device.h"

namespace predictor::cuda {

constexpr int kTileKeys = 64;
constexpr int kItemPairs = 64;  // of a row and a query head, which one block takes

// Short segments give a short context enough blocks; long ones keep a long context's partial results few.
constexpr int SegmentOf(int position) {
  return position < 512 ? position / 64 : position < 8192 ? 6 + position / 256 : 22 + position / 512;
}
constexpr int SegmentStart(int segment) {
  return segment < 8 ? segment * 64 : segment < 38 ? (segment - 6) * 256 : (segment - 22) * 512;
}
constexpr bool StartsSegment(int position) {
  return (position & (position <= 512 ? 63 : position <= 8192 ? 255 : 511)) == 0;
}

// The head size that the kernels work in. Queries are padded to it with zeros.
constexpr int KernelHead(int head_dim) {
  return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : head_dim <= 256 ? 256 : 512;
}

// A cache slot counts tokens through the whole cache.
struct Token {
  int position, length, cache_slot;
};

// Consecutive rows that find the same key at each position in [begin, end), as far as each of them sees.
// Positions before `prefix` go through the block table at `table`, and later ones are cache slots in the
// extras. In a tree that is all rows within the committed text, and after it a run of parent and child.
struct Item {
  int first_row, rows, table, prefix, extra_start, begin, end;
  int partial;  // where a split item's first row leaves its result
};

// A row's partial results are `stride` apart.
struct SplitRow {
  int row, partial, stride, segments;
};

template <typename T>
struct Range {
  const T* data;
  int count;
};

// For the layers that have this window. A whole item takes all segments of its rows, and merges them in
// registers. A split one takes one segment, and its rows are merged afterwards by the same arithmetic.
struct Schedule {
  int window;
  Range<Item> whole, split;
  Range<SplitRow> split_rows;
  int partials;
};

// On the device, and valid until another is staged in the same copy of the scratch memory.
struct StagedPlan {
  int rows;
  const Token* tokens;
  const int32_t *tables, *extras;
  std::vector<Schedule> schedules;
};

// `windows` may repeat; 0 is none.
StagedPlan StagePlan(const Plan& plan, const Cache& cache, int heads, std::vector<int> windows, int copy,
                     Device& device);

}  // namespace predictor::cuda
