// What the CPU library's ops share.
#pragma once

#include "bindings/checks.h"
#include "bindings/guard.h"
#include "cpu/kernels.h"

namespace predictor::bindings {

constexpr int kMostThreads = 1024;

// Where an op runs: `isa` counts the instruction sets that this CPU supports, from the plainest.
struct Cpu {
  const cpu::Kernels& kernels;
  cpu::Team team;

  static Cpu Take(int isa, int threads) {
    const auto& supported = cpu::SupportedKernels();
    Require(isa >= 0 && isa < static_cast<int>(supported.size()), "isa", "is not supported by this CPU");
    Require(threads >= 1 && threads <= kMostThreads, "threads", "is out of range");
    return {*supported[isa], cpu::Team(threads)};
  }
};

}  // namespace predictor::bindings
