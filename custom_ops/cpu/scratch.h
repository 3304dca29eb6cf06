// Working memory that a kernel keeps between calls, so that a step allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace predictor::cpu {

class Scratch {
 public:
  // Uninitialised, aligned to a cache line, and valid until the next call.
  template <typename T>
  T* Get(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > capacity_) {
      lines_.reset();
      capacity_ = 0;
      lines_.reset(new Line[lines + lines / 4]);
      capacity_ = lines + lines / 4;
    }
#if defined(__SANITIZE_ADDRESS__)  // so that the spare capacity hides no overrun
    ASAN_POISON_MEMORY_REGION(lines_.get(), capacity_ * sizeof(Line));
    ASAN_UNPOISON_MEMORY_REGION(lines_.get(), count * sizeof(T));
#endif
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };

  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

}  // namespace predictor::cpu
