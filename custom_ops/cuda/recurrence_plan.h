// What the recurrent kernels make of a pass's steps. The host works it out once, for all layers.
#pragma once

#include "common/recurrence.h"
#include "cuda/device.h"

namespace predictor::cuda {

// As a place: the state that the threads already hold.
constexpr int kRegisters = kNowhere - kMostLevels - 1;

// A step of the delta rule. It loads a state only if the threads hold another, and stores one only if a later
// step loads it, or it is the last in its frame. After a step to kNowhere they still hold the one before.
struct alignas(16) DeltaStep {
  int row, entry, before, after;
};

// A convolution's steps don't wait for each other, as each is told where its inputs are.
struct ConvolutionStep {
  int row, entry;
  int frame;  // that it is the last to write, or kNowhere
};

struct Source {
  enum Kind { kZeros, kRow, kEntry, kFrame } kind;
  int index;  // of a frame, among those of the step's run
  int age;    // within a frame, where 0 is the newest input
};

// The steps that one block takes. All of a sequence's steps that read or write a frame are one run, which
// copies the frames that it reads before it writes any.
struct ConvolutionRun {
  int first_step, steps, first_frame, frames;
};

// On the device, and valid until another is staged.
struct StagedSteps {
  const DeltaStep* steps;
  const int* starts;  // of each sequence's steps, and then their end
  int sequences;
  int levels;  // that are stored

  const ConvolutionRun* runs;
  const ConvolutionStep* convolution_steps;
  const Source* sources;  // [convolution step][taps]: its own input, and then ever older ones
  const int* frames;
  int run_count, taps, most_frames;
};

// `taps` is the most that a convolution has, or 0 if there is none.
StagedSteps StageSteps(const Recurrence& recurrence, int taps, Device& device);

}  // namespace predictor::cuda
