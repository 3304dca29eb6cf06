// A pool of our own rather than OpenMP: Paddle loads Intel's runtime, and an OpenMP barrier waits for every
// thread, so one descheduled thread would stall each of a pass's hundreds of jobs. Here a job ends when its
// tasks are done, by whichever threads had a core.
#include "cpu/team.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

namespace predictor::cpu {
namespace {

using std::chrono::microseconds;

// Workers stay awake across the Python between two passes, and sleep when the engine is idle.
constexpr microseconds kWorkerPatience{1000};
// The caller gives up its core sooner, so that a worker which lost its own can finish there.
constexpr microseconds kCallerPatience{100};
// After this long, a waiting thread offers its core to any other that is runnable.
constexpr microseconds kYieldAfter{30};

// Waits for a condition that another thread makes true and then announces.
class Signal {
 public:
  template <typename Ready>
  void Await(microseconds patience, const Ready& ready) {
    if (ready()) return;
    const auto start = std::chrono::steady_clock::now();
    for (microseconds waited{0}; waited < patience;) {
      for (int spin = 0; spin < 16; ++spin) {
        if (ready()) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
      waited = std::chrono::duration_cast<microseconds>(std::chrono::steady_clock::now() - start);
      if (waited > kYieldAfter) std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void Announce() {
    if (sleepers_ == 0) return;
    {
      std::lock_guard lock(mutex_);
    }
    wake_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
};

}  // namespace

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    try {
      for (int id = 1; id < threads; ++id) workers_.emplace_back([this, id] { Serve(id); });
    } catch (const std::exception&) {
      // The process has no threads or memory left. Those that exist take the missing ones' shares.
    }
  }

  ~Pool() {
    stopping_ = true;
    ++jobs_;
    posted_.Announce();
    for (std::thread& worker : workers_) worker.join();
  }

  int size() const { return static_cast<int>(shares_.size()); }

  void Run(int count, void (*call)(const void*, int), const void* closure) {
    call_ = call;
    closure_ = closure;
    unfinished_.store(count, std::memory_order_relaxed);
    const uint64_t tasks = count;
    for (int id = 0; id < size(); ++id) {
      const uint64_t next = tasks * id / size(), end = tasks * (id + 1) / size();
      shares_[id].range.store(end << 32 | next, std::memory_order_release);
    }
    ++jobs_;
    posted_.Announce();
    Work(0);
    finished_.Await(kCallerPatience, [this] { return unfinished_ == 0; });
    if (!has_failed_) return;
    has_failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // end << 32 | next
  };

  static bool HasTask(uint64_t range) { return static_cast<uint32_t>(range) < (range >> 32); }

  // A claimed task keeps its job alive, so `call_` is read only after a claim. A worker that wakes late
  // therefore finds either nothing or the next job.
  void Work(int id) {
    int done = 0;
    for (int offset = 0; offset < size(); ++offset) {
      std::atomic<uint64_t>& share = shares_[(id + offset) % size()].range;
      while (HasTask(share.load(std::memory_order_relaxed))) {
        const uint64_t claim = share.fetch_add(1, std::memory_order_acquire);
        if (!HasTask(claim)) break;
        try {
          call_(closure_, static_cast<int>(static_cast<uint32_t>(claim)));
        } catch (...) {  // kept for the caller, who may not leave while other tasks use its closure
          if (!has_failed_.exchange(true)) failure_ = std::current_exception();
        }
        ++done;
      }
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.Announce();
  }

  void Serve(int id) {
    for (uint64_t seen = 0; !stopping_;) {
      posted_.Await(kWorkerPatience, [&] { return jobs_ != seen || stopping_; });
      seen = jobs_;
      Work(id);
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  Signal posted_, finished_;
  alignas(128) std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> stopping_{false};
  void (*call_)(const void*, int) = nullptr;
  const void* closure_ = nullptr;
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;
  alignas(128) std::atomic<int> unfinished_{0};
};

namespace {

struct SharedPool {
  std::mutex turn;
  std::unique_ptr<Pool> pool;
};

// Never destroyed: an op may still be running at exit. A forked child has no workers, so it starts anew.
SharedPool& Shared() {
  static SharedPool* shared = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&Shared()) SharedPool; });
    return new SharedPool;
  }();
  return *shared;
}

}  // namespace

Team::Team(int threads) : turn_(Shared().turn), size_(threads) {
  std::unique_ptr<Pool>& pool = Shared().pool;
  if (!pool || pool->size() != threads) pool = std::make_unique<Pool>(threads);
  pool_ = pool.get();
}

void Team::Run(int count, void (*call)(const void*, int), const void* closure) {
  pool_->Run(count, call, closure);
}

}  // namespace predictor::cpu
