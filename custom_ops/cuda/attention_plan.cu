#include <limits>

#include "cuda/attention_plan.h"

namespace predictor::cuda {
namespace {

constexpr int kMostDraftRows = 64, kShortContext = 1024;
constexpr int kMemoryPerPartialByte = 128;  // partial results may take this little of the card's memory

// Rows [first, end) of one sequence. `longest` is the one that sees the most.
struct Run {
  int first, end, longest;
};

class Planner {
 public:
  Planner(const Plan& plan, const Cache& cache, int heads, const Card& card)
      : plan_(plan),
        cache_(cache),
        item_rows_(std::max(1, kItemPairs / (heads / cache.kv_heads))),
        multiprocessors_(card.multiprocessors),
        most_partials_(card.memory / kMemoryPerPartialByte / sizeof(float) / heads /
                       KernelHead(cache.padded_dim)) {
    for (const Row* row = plan.rows; row != plan.rows + plan.row_count; ++row) {
      tokens.push_back({row->position, row->Length(), CacheSlot(*row, row->slot)});
      extra_starts_.push_back(extras.size());
      for (int i = 0; i < row->extra_count; ++i)
        extras.push_back(CacheSlot(*row, plan.extras[row->extra_start + i]));
    }
  }

  // Appends to the lists. The schedule's ranges have their counts, but no data yet.
  Schedule Add(int window) {
    window_ = window, partials_ = 0;
    whole_.clear(), split_.clear();
    const size_t earlier_rows = split_rows.size();
    for (int first = 0, end = 0; first < plan_.row_count; first = end) {
      while (end < plan_.row_count && plan_.rows[end].sequence == plan_.rows[first].sequence) ++end;
      AddSequence(first, end);
    }
    // The longest items of a prompt start first.
    items.insert(items.end(), whole_.rbegin(), whole_.rend());
    items.insert(items.end(), split_.rbegin(), split_.rend());
    auto count = [](size_t size) { return static_cast<int>(size); };
    return {window,
            {nullptr, count(whole_.size())},
            {nullptr, count(split_.size())},
            {nullptr, count(split_rows.size() - earlier_rows)},
            count(partials_)};
  }

  std::vector<Token> tokens;
  std::vector<int32_t> extras;
  std::vector<Item> items;
  std::vector<SplitRow> split_rows;

 private:
  int CacheSlot(const Row& row, int slot) const {
    const int size = cache_.BlockTokens();
    return plan_.Table(row)[slot / size] * size + slot % size;
  }

  int SlotAt(const Row& row, int position) const {
    return position < row.prefix ? position : plan_.extras[row.extra_start + position - row.prefix];
  }

  bool Agree(const Row& a, const Row& b) const {
    for (int position = std::min(a.prefix, b.prefix); position < std::min(a.Length(), b.Length()); ++position)
      if (SlotAt(a, position) != SlotAt(b, position)) return false;
    return true;
  }

  Run AllOf(int first, int end) const {
    Run run{first, end, first};
    for (int row = first; row < end; ++row)
      if (Length(row) > Length(run.longest)) run.longest = row;
    return run;
  }

  // The most rows from `first` on that agree at every position.
  Run Agreeing(int first, int end) const {
    Run run{first, first + 1, first};
    for (; run.end < end && Agree(plan_.rows[run.longest], plan_.rows[run.end]); ++run.end)
      if (Length(run.end) > Length(run.longest)) run.longest = run.end;
    return run;
  }

  int Length(int row) const { return plan_.rows[row].Length(); }

  // The start of the first tile that any of the rows sees.
  int Begin(const Run& run) const {
    int first = Length(run.longest);
    for (int row = run.first; row < run.end; ++row) first = std::min(first, plan_.rows[row].First(window_));
    return first / kTileKeys * kTileKeys;
  }

  int Segments(const Run& run) const {
    return SegmentOf(Length(run.longest) - 1) - SegmentOf(Begin(run)) + 1;
  }

  Item ItemOf(const Run& run) const {
    const Row& row = plan_.rows[run.longest];
    return {run.first,
            run.end - run.first,
            row.sequence * plan_.table_width,
            row.prefix,
            extra_starts_[run.longest],
            Begin(run),
            row.Length(),
            0};
  }

  void AddSequence(int first, int end) {
    const Run all = AllOf(first, end);
    const int rows = end - first;
    const bool is_prompt = rows > kMostDraftRows && Agreeing(first, end).end == end;
    const bool fills_card = int64_t{CeilDiv(rows, item_rows_)} * cache_.kv_heads >= multiprocessors_;
    const bool is_whole = (is_prompt && (fills_card || Length(all.longest) - Begin(all) <= kShortContext)) ||
                          partials_ + static_cast<size_t>(rows) * Segments(all) > most_partials_;
    const size_t earlier = split_.size();
    for (int row = first; row < end;) {
      const int last = std::min(row + item_rows_, end);
      const Run run = is_whole ? Agreeing(row, last) : AllOf(row, last);
      is_whole ? whole_.push_back(ItemOf(run)) : Split(run);
      row = run.end;
    }
    // Items that read the same keys run together, and meet in the cache.
    std::stable_sort(split_.begin() + earlier, split_.end(),
                     [](const Item& a, const Item& b) { return a.begin < b.begin; });
  }

  // Partial results are [segment][row of `all`].
  void Split(const Run& all) {
    const int rows = all.end - all.first, lowest = SegmentOf(Begin(all));
    auto partial = [&](int row, int segment) {
      return static_cast<int>(partials_) + (segment - lowest) * rows + row - all.first;
    };
    auto add = [&](const Run& run, int from, int to) {
      const Item whole = ItemOf(run);
      for (int segment = std::max(from, SegmentOf(whole.begin));
           segment < to && SegmentStart(segment) < whole.end; ++segment) {
        Item& item = split_.emplace_back(whole);
        item.begin = std::max(whole.begin, SegmentStart(segment));
        item.end = std::min(whole.end, SegmentStart(segment + 1));
        item.partial = partial(run.first, segment);
      }
    };
    int shared = SegmentOf(Length(all.longest));  // the segments before this are the same for all
    for (int row = all.first; row < all.end; ++row) {
      const Row& own = plan_.rows[row];
      if (own.extra_count) shared = std::min(shared, SegmentOf(own.prefix));
      const int segment = SegmentOf(own.First(window_));
      split_rows.push_back({row, partial(row, segment), rows, SegmentOf(own.Length() - 1) - segment + 1});
    }
    add(all, 0, shared);
    for (Run run{0, all.first, 0}; run.end < all.end;) {
      run = Agreeing(run.end, all.end);
      add(run, shared, std::numeric_limits<int>::max());
    }
    partials_ += static_cast<size_t>(rows) * Segments(all);
  }

  const Plan& plan_;
  const Cache& cache_;
  const int item_rows_, multiprocessors_;
  const size_t most_partials_;
  std::vector<int> extra_starts_;
  // Of the schedule that is being made.
  int window_ = 0;
  size_t partials_ = 0;
  std::vector<Item> whole_, split_;
};

}  // namespace

StagedPlan StagePlan(const Plan& plan, const Cache& cache, int heads, std::vector<int> windows, int copy,
                     Device& device) {
  Planner planner(plan, cache, heads, device.card());
  StagedPlan staged{plan.row_count, nullptr, nullptr, nullptr, {}};
  std::sort(windows.begin(), windows.end());
  windows.erase(std::unique(windows.begin(), windows.end()), windows.end());
  for (int window : windows) staged.schedules.push_back(planner.Add(window));
  size_t sequences = 0;
  for (int row = 0; row < plan.row_count; ++row)
    sequences = std::max<size_t>(sequences, plan.rows[row].sequence + 1);
  const Item* items;
  const SplitRow* split_rows;
  std::tie(staged.tokens, staged.tables, staged.extras, items, split_rows) =
      device.StageAs(Scratch::kPlan, copy, SpanOf(planner.tokens),
                     HostSpan<int32_t>{plan.tables, sequences * plan.table_width}, SpanOf(planner.extras),
                     SpanOf(planner.items), SpanOf(planner.split_rows));
  for (Schedule& schedule : staged.schedules) {
    schedule.whole.data = items, items += schedule.whole.count;
    schedule.split.data = items, items += schedule.split.count;
    schedule.split_rows.data = split_rows, split_rows += schedule.split_rows.count;
  }
  return staged;
}

}  // namespace predictor::cuda
