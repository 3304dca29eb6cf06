// The threads that run a kernel.
#pragma once

#include <mutex>

namespace predictor::cpu {

class Pool;

// Holds the process's worker threads for as long as it lives, so concurrent ops take turns.
class Team {
 public:
  explicit Team(int threads);

  int size() const { return size_; }

  // Calls task(i) once for each i in [0, count), on any thread. Each thread starts on a contiguous share,
  // which keeps its memory reads sequential, and then takes what others have not reached.
  template <typename Task>
  void ForEach(int count, const Task& task) {
    if (count == 1 || size_ == 1) {
      for (int i = 0; i < count; ++i) task(i);
    } else if (count > 0) {
      Run(count, [](const void* closure, int i) { (*static_cast<const Task*>(closure))(i); }, &task);
    }
  }

 private:
  void Run(int count, void (*call)(const void*, int), const void* closure);

  std::unique_lock<std::mutex> turn_;
  Pool* pool_;
  int size_;
};

}  // namespace predictor::cpu
