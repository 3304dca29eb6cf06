// Runs a program on one instruction set's kernels.
#pragma once

#include "common/program.h"
#include "cpu/kernels.h"

namespace predictor::cpu {

void Run(program::Program& program, const Kernels& kernels, Team& team);

}  // namespace predictor::cpu
