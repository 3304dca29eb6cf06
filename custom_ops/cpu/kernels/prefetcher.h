// Asks for weights ahead of their use. A panel that takes n tiles moves it at 1/n of the speed of reading,
// so that the next panel arrives during all of this one's arithmetic. Weights go to the L2 cache: on Zen 4
// that makes a small model's pass about a tenth quicker than fetching into L1, where the activations are.
constexpr int kIntoL1 = 3, kIntoL2 = 2;

struct Prefetcher {
  uintptr_t address;
  int stride;

  template <int kLocality = kIntoL2>
  PREDICTOR_INLINE void Lines(int count) {
    PREDICTOR_UNROLL
    for (int line = 0; line < count; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
      address += stride;
    }
  }
};
