// A running block of the emulation, and its scheduler.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "cuda_runtime.h"

namespace emulation {

constexpr int kLanes = 32;
constexpr uint32_t kSharedStart = 1024;  // the address of dynamic shared memory

// Set and read through ctypes. The card must be set before the first op.
struct Controls {
  int64_t is_reversed;  // the order of blocks, warps and lanes
  int64_t is_deferred;  // work waits for a synchronisation, and overlapped kernels start early
  int64_t is_hopper, multiprocessors, shared_bytes, free_bytes;
  int64_t allocations, synchronisations, fetched_bytes;
};

// What hardware would answer with a fault, a hang or garbage ends the process.
void Require(bool holds, const char* rule);

struct Kernel {
  std::function<void()> run;
  dim3 grid, threads;
  size_t shared_bytes;
};

struct Barrier {
  int count, pending;
  int64_t bytes = 0;  // expected, less landed
  int parity = 0;     // of the phase under way
  bool is_published = false;
};

// One thread's cp.async, with what it read.
struct SmallCopy {
  uint8_t* to;
  int size;
  uint8_t bytes[16];
};

struct Fiber;
// Run for the whole warp once each lane has come to it.
using Collective = void (*)(Fiber* const* lanes);

struct Fiber {
  enum State { kReady, kAtWarp, kAtBlock, kAtBarrier, kAtEarlierKernels, kDone };

  void* stack;
  State state;
  Collective collective;
  void* operands;  // of the collective, on the fiber's stack
  const Barrier* barrier;
  int parity;
  // Copies that have not landed are the last ones. The groups hold counts of copies from the first on.
  std::deque<SmallCopy> copies;
  size_t landed;
  std::deque<size_t> copy_groups;
};

struct Warp {
  // wgmma's work, in committed groups and then the open one.
  std::deque<std::vector<std::function<void()>>> groups{1};
  bool is_fenced = false;
};

class Block {
 public:
  Block(const Kernel& kernel, int index);
  ~Block();

  // Until every thread has ended, or, with `is_early`, until none can go on before the earlier kernels end.
  void Run(bool is_early);

  // These are for the running thread.
  Fiber& fiber() { return *fibers_[threadIdx.x]; }
  Warp& warp() { return warps_[threadIdx.x / kLanes]; }
  void Pause(Fiber::State state);
  void Together(Collective collective, void* operands);
  int Synchronise(bool holds);
  uint8_t* SharedAt(uint32_t address, size_t bytes);  // aligned to them, or to 16

  const Kernel& kernel;
  std::unique_ptr<uint4[]> shared;
  std::map<uint32_t, Barrier> barriers;
  // Asynchronous work, oldest first. One piece is done only when no thread can go on without it.
  std::deque<std::function<void()>> in_flight;
  bool lets_next_start = false;
  bool has_freed_waiters = false;  // so the running warp stops, and they overtake it

 private:
  bool RunWarp(int warp, bool is_early);

  dim3 index_;
  std::vector<Fiber*> fibers_;
  std::vector<Warp> warps_;
  int votes_ = 0, last_votes_ = 0;
};

extern Block* block;  // the running one

}  // namespace emulation

extern "C" __attribute__((visibility("default"))) emulation::Controls emulation_controls;
