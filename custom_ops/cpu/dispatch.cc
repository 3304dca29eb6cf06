#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace predictor::cpu {

namespace {

#if defined(__x86_64__)
void AddTuned(std::vector<const Kernels*>& found) {
  // The builtin also checks that the operating system saves the wide registers.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return;
  found.push_back(&kAvx2);
#if defined(PREDICTOR_HAS_AVX_VNNI)
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4)) found.push_back(&kAvxVnni);
#endif
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni"))) {
    return;
  }
  found.push_back(&kAvx512);
  if (__builtin_cpu_supports("avx512bf16")) found.push_back(&kAvx512Bf16);
  if (__builtin_cpu_supports("avx512vbmi")) {
    static const Kernels best =
        found.back()->With(found.back()->name, &Kernels::sign_linear, kVbmiSignLinear);
    found.back() = &best;
  }
}
#elif defined(__aarch64__) && defined(__APPLE__)
bool Has(const char* feature) {
  int value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
}

void AddTuned(std::vector<const Kernels*>& found) {
  found.push_back(&kNeon);
  if (Has("hw.optional.arm.FEAT_I8MM")) found.push_back(&kNeonI8mm);
}
#elif defined(__aarch64__)
void AddTuned(std::vector<const Kernels*>& found) {
  // Linux's HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries don't name.
  if (getauxval(AT_HWCAP) & 1 << 20) found.push_back(&kNeon);
  if (getauxval(AT_HWCAP2) & 1 << 13) found.push_back(&kNeonI8mm);
}
#else
void AddTuned(std::vector<const Kernels*>&) {}
#endif

}  // namespace

const std::vector<const Kernels*>& SupportedKernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found{&kPortable};
    AddTuned(found);
    return found;
  }();
  return supported;
}

}  // namespace predictor::cpu
