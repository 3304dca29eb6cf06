// The cycles that one thread's matrix product takes for 256 multiply-adds, on weights that are in the cache.
// That includes rounding the activations and writing the results. benchmarks/README.md has the command.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/scratch.h"

using namespace predictor;
using namespace predictor::cpu;

template <typename Work>
double LeastSeconds(const Work& work) {
  double least = 1e9;
  for (int turn = 0; turn < 40; ++turn) {
    const auto started = std::chrono::steady_clock::now();
    work();
    least =
        std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return least;
}

// From a chain of integer multiplications, each of which takes 3 cycles on x86-64.
double CyclesASecond() {
  return 3e6 / LeastSeconds([] {
           uint64_t value = 3;
           for (int i = 0; i < 1000000; ++i) asm volatile("" : "+r"(value *= value));
         });
}

int main() {
  constexpr int kInputs = 1024, kOutputs = 2048, kRows[] = {1, 4, 8, 16, 60};
  std::mt19937 random(0);
  std::vector<float> values(kInputs * kOutputs), out(kInputs * kOutputs);
  std::generate(values.begin(), values.end(), [&] { return std::normal_distribution<float>()(random); });
  std::vector<uint8_t> blocks(values.size(), 0x21);
  Team team(1);
  Scratch memory;
  const double clock = CyclesASecond();
  std::printf("%.2f GHz\n", clock / 1e9);
  for (const Kernels* kernels : SupportedKernels()) {
    if (kernels == SupportedKernels().front()) continue;  // the portable ones
    for (const auto& [name, format] : {std::pair{"bf16", Format::kBfloat16},
                                       {"int8", Format::kInt8},
                                       {"int6", Format::kInt6},
                                       {"int4", Format::kInt4},
                                       {"int1", Format::kInt1},
                                       {"Q4_K", Format::kQ4_K},
                                       {"Q5_K", Format::kQ5_K},
                                       {"Q6_K", Format::kQ6_K}}) {
      const Matrix weight{memory.Get<uint8_t>(4 * values.size()), format, kOutputs / kPanel, kInputs / kGroup,
                          format == Format::kBfloat16};
      kernels->pack({IsStoredOnly(format) ? static_cast<void*>(blocks.data()) : values.data(),
                     IsStoredOnly(format) ? format : Format::kFloat32, kOutputs, kInputs, weight, 0},
                    team);
      std::printf("%s %s:", kernels->name, name);
      for (int rows : kRows) {
        const LinearJob job{values.data(), rows, kInputs, {}, weight, out.data(), kOutputs};
        std::printf("  %d rows %.2f", rows,
                    LeastSeconds([&] { kernels->Linear(job, team); }) * clock * 256 / rows / values.size());
      }
      std::printf("\n");
    }
  }
}
