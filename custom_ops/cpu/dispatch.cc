#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace predictor::cpu {

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Bf16;

const std::vector<const Kernels*>& SupportedKernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found{&kPortable};
#if defined(__x86_64__)
    // The builtin also checks that the operating system saves the wide registers.
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return found;
    found.push_back(&kAvx2);
    if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
          __builtin_cpu_supports("avx512vnni"))) {
      return found;
    }
    found.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx512bf16")) found.push_back(&kAvx512Bf16);
#endif
    return found;
  }();
  return supported;
}

}  // namespace predictor::cpu
