// The checks of the recurrent layers' operands, on any device.
#pragma once

#include <algorithm>
#include <vector>

#include "bindings/checks.h"
#include "common/recurrence.h"

namespace predictor::bindings {

// Each row has one step, and no level is read before its sequence has written it.
inline Recurrence AsRecurrence(const Tensor& frames, const Tensor& log, const Tensor& steps, int rows) {
  Recurrence own{};
  own.frames = Data<float>(frames, "frames", DataType::FLOAT32, {kAnySize, kAnySize});
  own.log = Data<float>(log, "log", DataType::FLOAT32, {kAnySize, kAnySize});
  own.frame_size = Size(frames, 1), own.entry_size = Size(log, 1);
  own.steps = Data<Step>(steps, "steps", DataType::INT32, {kAnySize, sizeof(Step) / sizeof(int32_t)},
                         phi::CPUPlace());
  own.step_count = Size(steps, 0);
  std::vector<bool> has_step(rows);
  int sequence = -1;
  unsigned written = 0;  // a bit for each level
  for (const Step* step = own.steps; step != own.steps + own.step_count; ++step) {
    Require(step->sequence >= std::max(sequence, 0), "steps", "are not in the order of their sequences");
    if (step->sequence > sequence) sequence = step->sequence, written = 0;
    Require(step->row >= -1 && step->row < rows && step->entry >= (step->row < 0 ? 0 : -1) &&
                step->entry < Size(log, 0),
            "steps", "name a missing row or entry");
    for (int place : {step->before, step->after})
      Require(place >= kNowhere - kMostLevels && place < Size(frames, 0), "steps", "name a missing place");
    Require(step->before >= kNowhere || written >> LevelOf(step->before) & 1, "steps", "read an empty level");
    if (step->after < kNowhere) {
      written |= 1u << LevelOf(step->after);
      own.levels = std::max(own.levels, LevelOf(step->after) + 1);
    }
    if (step->row < 0) continue;
    Require(!has_step[step->row], "steps", "name a row twice");
    has_step[step->row] = true;
  }
  Require(std::count(has_step.begin(), has_step.end(), true) == rows, "steps", "leave out a row");
  return own;
}

// The view of a layer whose parts begin at these offsets.
template <typename Layer>
Recurrence ForLayer(Recurrence whole, const Layer& layer, int state_offset, int entry_offset) {
  Require(state_offset >= 0 && state_offset % 16 == 0 && whole.frame_size % 16 == 0 &&
              state_offset + layer.StateSize() <= static_cast<int64_t>(whole.frame_size),
          "a state", "is not in its frame");
  Require(entry_offset >= 0 && entry_offset + layer.EntrySize() <= static_cast<int64_t>(whole.entry_size),
          "a layer's part", "is not in the log's entry");
  whole.frames += state_offset, whole.log += entry_offset;
  return whole;
}

}  // namespace predictor::bindings
