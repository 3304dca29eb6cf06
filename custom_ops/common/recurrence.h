// The states of recurrent layers, and the steps that a pass takes through them. `Recurrence` in
// predictor/ops/operands.py says what they mean. A layer's part of a frame is in its back end's own order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/qualifiers.h"
#include "common/weight_layout.h"

namespace predictor {

// A place holds a state. It is a frame's number, kNowhere, or below that a level of scratch memory.
constexpr int kNowhere = -1;
constexpr int kMostLevels = 16;
PREDICTOR_ANYWHERE constexpr int LevelOf(int place) { return kNowhere - 1 - place; }

// One token. Without a row it is replayed from its entry of the log. With one, it is written to any entry.
struct Step {
  int32_t sequence, row, entry, before, after;
};

// One layer's view. A sequence's steps are neighbours, and run in order.
struct Recurrence {
  float *frames, *log;  // at the layer's part of the first frame, and of the first entry
  size_t frame_size, entry_size;
  const Step* steps;  // host
  int step_count;
  int levels;  // that the steps use

  PREDICTOR_ANYWHERE float* Frame(int place) const { return frames + place * frame_size; }
  PREDICTOR_ANYWHERE float* Entry(const Step& step) const { return log + step.entry * entry_size; }
};

constexpr int kMostTaps = 16;

// Its state is the last taps - 1 inputs, and its entry is one input.
struct ConvolutionLayer {
  const float* weight;  // [taps][channels]; the last tap is on the row itself
  int taps, channels;
  bool has_silu;

  int64_t StateSize() const { return int64_t{taps - 1} * channels; }
  int64_t EntrySize() const { return channels; }
};

constexpr int kStateColumns = 64;  // what a value head's state is padded to a multiple of
constexpr float kUnitEpsilon = 1e-6f;

// Its state is [key_dim][value_dim] for each value head. Its entry is what the update needs: the key heads'
// unit keys, each value head's correction beta (v - alpha S^T k), and then their alphas.
struct DeltaLayer {
  const float *decay, *dt_bias;  // [value_heads]
  int key_heads, key_dim, value_heads, value_dim;
  bool is_tiled;

  PREDICTOR_ANYWHERE int KeyHead(int head) const {
    return is_tiled ? head % key_heads : head / (value_heads / key_heads);
  }
  // True of one value head for each key head.
  PREDICTOR_ANYWHERE bool LogsKey(int head) const {
    return is_tiled ? head < key_heads : head % (value_heads / key_heads) == 0;
  }
  PREDICTOR_ANYWHERE int Keys() const { return key_heads * key_dim; }
  PREDICTOR_ANYWHERE int Values() const { return value_heads * value_dim; }
  int HeadSize() const { return key_dim * RoundUp(value_dim, kStateColumns); }
  int64_t StateSize() const { return int64_t{value_heads} * HeadSize(); }
  int64_t EntrySize() const { return Keys() + Values() + value_heads; }
};

}  // namespace predictor
