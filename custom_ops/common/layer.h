// The weights of one decoder layer.
#pragma once

#include "common/weight_layout.h"

namespace predictor {

struct Layer {
  const float* attention_norm;
  Matrix qkv, attention_out;
  const float* mlp_norm;
  Matrix gate_up, down;
};

}  // namespace predictor
