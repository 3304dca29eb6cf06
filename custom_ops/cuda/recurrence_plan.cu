#include <map>

#include "cuda/recurrence_plan.h"

namespace predictor::cuda {
namespace {

constexpr int kRunSteps = 16;

// One sequence's steps, as a forest.
struct Lineage {
  Lineage(const Step* steps, int count) : steps(steps), count(count), parents(count), is_last(count) {
    std::map<int, int> writers;  // by place
    for (int at = 0; at < count; ++at) {
      const auto found = writers.find(steps[at].before);
      parents[at] = found == writers.end() ? -1 : found->second;
      if (steps[at].after != kNowhere) writers[steps[at].after] = at;
    }
    for (const auto [place, at] : writers) is_last[at] = place >= 0;
  }

  const Step* steps;
  int count;
  std::vector<int> parents;   // the step whose state it reads, or -1 for one from before the pass
  std::vector<bool> is_last;  // to write a frame
};

struct DeltaPlan {
  std::vector<DeltaStep> steps;
  std::vector<int> starts{0};
  int levels = 0;

  void Add(const Lineage& own) {
    int held_step = -1, held_place = kRegisters;  // its parent and its place name the state in registers
    for (int at = 0; at < own.count; ++at) {
      const Step& step = own.steps[at];
      const int parent = own.parents[at];
      const bool is_held = parent == held_step && step.before == held_place;
      if (!is_held && parent >= 0) {
        steps[starts.back() + parent].after = step.before;
        levels = std::max(levels, LevelOf(step.before) + 1);
      }
      const bool is_leaf = step.after == kNowhere;
      steps.push_back({step.row, step.entry, is_held ? kRegisters : step.before,
                       is_leaf || own.is_last[at] ? step.after : kRegisters});
      held_step = is_leaf ? parent : at, held_place = is_leaf ? step.before : step.after;
    }
    starts.push_back(steps.size());
  }
};

struct ConvolutionPlan {
  explicit ConvolutionPlan(int taps) : taps(taps) {}

  int taps, most_frames = 0;
  std::vector<ConvolutionRun> runs;
  std::vector<ConvolutionStep> steps;
  std::vector<Source> sources;
  std::vector<int> frames;

  void Add(const Lineage& own) {
    const int first_frame = frames.size();
    std::vector<Source> inputs(static_cast<size_t>(own.count) * taps);
    std::vector<int> with_frames, others;
    for (int at = 0; at < own.count; ++at) {
      const Step& step = own.steps[at];
      Source* input = &inputs[static_cast<size_t>(at) * taps];
      input[0] = step.row < 0 ? Source{Source::kEntry, step.entry, 0} : Source{Source::kRow, step.row, 0};
      if (own.parents[at] >= 0) {
        std::copy_n(&inputs[static_cast<size_t>(own.parents[at]) * taps], taps - 1, input + 1);
      } else if (step.before != kNowhere) {
        const size_t found =
            std::find(frames.begin() + first_frame, frames.end(), step.before) - frames.begin();
        if (found == frames.size()) frames.push_back(step.before);
        for (int age = 0; age < taps - 1; ++age)
          input[1 + age] = {Source::kFrame, static_cast<int>(found) - first_frame, age};
      }
      if (step.row >= 0 || own.is_last[at])
        (own.is_last[at] || input[taps - 1].kind == Source::kFrame ? with_frames : others).push_back(at);
    }
    auto add_run = [&](const int* members, int count, int frame_count) {
      runs.push_back({static_cast<int>(steps.size()), count, first_frame, frame_count});
      most_frames = std::max(most_frames, frame_count);
      for (const int* at = members; at != members + count; ++at) {
        const Step& step = own.steps[*at];
        steps.push_back({step.row, step.entry, own.is_last[*at] ? step.after : kNowhere});
        const Source* input = &inputs[static_cast<size_t>(*at) * taps];
        sources.insert(sources.end(), input, input + taps);
      }
    };
    if (!with_frames.empty()) add_run(with_frames.data(), with_frames.size(), frames.size() - first_frame);
    for (int at = 0, count = others.size(); at < count; at += kRunSteps)
      add_run(&others[at], std::min(kRunSteps, count - at), 0);
  }
};

}  // namespace

StagedSteps StageSteps(const Recurrence& recurrence, int taps, Device& device) {
  DeltaPlan delta;
  ConvolutionPlan convolution(taps);
  for (const Step *first = recurrence.steps, *end = first + recurrence.step_count; first != end;) {
    const Step* next =
        std::find_if(first, end, [&](const Step& own) { return own.sequence != first->sequence; });
    const Lineage lineage(first, next - first);
    delta.Add(lineage);
    if (taps) convolution.Add(lineage);
    first = next;
  }
  StagedSteps own{};
  std::tie(own.steps, own.starts, own.runs, own.convolution_steps, own.sources, own.frames) =
      device.StageAs(Scratch::kSteps, 0, SpanOf(delta.steps), SpanOf(delta.starts), SpanOf(convolution.runs),
                     SpanOf(convolution.steps), SpanOf(convolution.sources), SpanOf(convolution.frames));
  own.sequences = delta.starts.size() - 1, own.levels = delta.levels;
  own.run_count = convolution.runs.size(), own.taps = taps, own.most_frames = convolution.most_frames;
  return own;
}

}  // namespace predictor::cuda
