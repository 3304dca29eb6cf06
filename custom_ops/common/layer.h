// The weights of one decoder layer.
#pragma once

#include "common/weight_layout.h"

namespace predictor {

// Beside a matrix W, makes its product W x + up (down x). The rank counts as whole panels: padding is zeros.
struct LowRank {
  Matrix down, up;

  bool IsPresent() const { return down.data != nullptr; }
  int PaddedRank() const { return down.panels * kPanel; }
  int PaddedOutputs() const { return up.panels * kPanel; }
};

// What a family may change in attention.
struct AttentionVariant {
  const float *query_norm, *key_norm;  // [head_dim], or null: an RMS norm of each head, before the rotation
  float epsilon;
  int window;  // how many of its last logical positions a row sees, or 0 for all
};

struct Layer {
  const float* attention_norm;
  Matrix qkv, attention_out;
  const float* mlp_norm;
  Matrix gate_up, down;
  const float* qkv_bias = nullptr;
  AttentionVariant variant{};
  LowRank qkv_adapter{}, attention_out_adapter{}, gate_up_adapter{}, down_adapter{};
};

}  // namespace predictor
