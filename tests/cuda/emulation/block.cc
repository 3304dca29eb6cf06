// x86-64 only. A warp runs as far as it can before the next one starts, so code that lacks a barrier reads
// too early or too late in one of the two orders.
#include "block.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a call must keep, and goes on from another stack.
extern "C" void SwitchStack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl SwitchStack
  .hidden SwitchStack
SwitchStack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulation {

Block* block;

namespace {

constexpr int kStackWords = 8192 + 8;

void* scheduler;
std::vector<Fiber*> idle;

void FiberMain() {
  for (;;) {
    block->kernel.run();
    Require(block->fiber().copies.empty(), "a thread ended with copies in flight");
    block->Pause(Fiber::kDone);
  }
}

Fiber* TakeFiber() {
  if (idle.empty()) {
    void** top = static_cast<void**>(std::calloc(kStackWords, sizeof(void*))) + kStackWords;
    top[-2] = reinterpret_cast<void*>(FiberMain);
    idle.emplace_back(new Fiber{})->stack = top - 8;
  }
  Fiber* fiber = idle.back();
  idle.pop_back();
  fiber->state = Fiber::kReady, fiber->landed = 0;
  fiber->copy_groups.clear();
  return fiber;
}

int InOrder(int index, int count) { return emulation_controls.is_reversed ? count - 1 - index : index; }

bool AllAre(Fiber* const* fibers, size_t count, Fiber::State state) {
  return std::all_of(fibers, fibers + count, [&](const Fiber* fiber) { return fiber->state == state; });
}

}  // namespace

void Require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "emulation: %s\n", rule);
  std::abort();
}

Block::Block(const Kernel& kernel, int index)
    : kernel(kernel),
      shared(new uint4[kernel.shared_bytes / sizeof(uint4)]),
      fibers_(kernel.threads.x),
      warps_(kernel.threads.x / kLanes) {
  const dim3& grid = kernel.grid;
  const int at = InOrder(index, grid.x * grid.y * grid.z);
  index_ = dim3(at % grid.x, at / grid.x % grid.y, at / grid.x / grid.y);
  std::memset(shared.get(), 0xff, kernel.shared_bytes);  // NaN in every float type
  std::generate(fibers_.begin(), fibers_.end(), TakeFiber);
}

Block::~Block() { idle.insert(idle.end(), fibers_.rbegin(), fibers_.rend()); }

void Block::Run(bool is_early) {
  block = this, blockIdx = index_, blockDim = kernel.threads, gridDim = kernel.grid;
  for (const int warps = warps_.size();;) {
    bool has_moved = false;
    for (int warp = 0; warp < warps; ++warp) has_moved |= RunWarp(InOrder(warp, warps), is_early);
    if (AllAre(fibers_.data(), fibers_.size(), Fiber::kDone)) break;
    if (AllAre(fibers_.data(), fibers_.size(), Fiber::kAtBlock)) {
      last_votes_ = votes_, votes_ = 0;
      for (Fiber* fiber : fibers_) fiber->state = Fiber::kReady;
    } else if (!has_moved) {
      if (in_flight.empty() && is_early) return;
      Require(!in_flight.empty(), "deadlock: threads diverged, or wait at a barrier that never opens");
      for (has_freed_waiters = false; !has_freed_waiters && !in_flight.empty(); in_flight.pop_front())
        in_flight.front()();
    }
  }
  Require(in_flight.empty(), "a block ended with copies in flight");
}

bool Block::RunWarp(int warp, bool is_early) {
  Fiber* const* lanes = fibers_.data() + warp * kLanes;
  bool has_moved = false;
  for (has_freed_waiters = false; !has_freed_waiters;) {
    for (int i = 0; i < kLanes; ++i) {
      const int lane = InOrder(i, kLanes);
      Fiber& fiber = *lanes[lane];
      if (fiber.state == Fiber::kReady || (fiber.state == Fiber::kAtEarlierKernels && !is_early) ||
          (fiber.state == Fiber::kAtBarrier && fiber.barrier->parity != fiber.parity)) {
        threadIdx.x = warp * kLanes + lane, has_moved = true;
        SwitchStack(&scheduler, fiber.stack);
      }
    }
    if (!AllAre(lanes, kLanes, Fiber::kAtWarp)) break;
    for (int lane = 0; lane < kLanes; ++lane) {
      Require(lanes[lane]->collective == lanes[0]->collective,
              "a warp's lanes are at different instructions");
      lanes[lane]->state = Fiber::kReady;
    }
    lanes[0]->collective(lanes);
  }
  return has_moved;
}

void Block::Pause(Fiber::State state) {
  fiber().state = state;
  SwitchStack(&fiber().stack, scheduler);
}

void Block::Together(Collective collective, void* operands) {
  fiber().collective = collective, fiber().operands = operands;
  Pause(Fiber::kAtWarp);
}

int Block::Synchronise(bool holds) {
  votes_ += holds;
  Pause(Fiber::kAtBlock);
  return last_votes_;
}

uint8_t* Block::SharedAt(uint32_t address, size_t bytes) {
  Require(address % std::min<size_t>(bytes, 16) == 0, "a shared address is not aligned");
  Require(address >= kSharedStart && address - kSharedStart + bytes <= kernel.shared_bytes,
          "an address is outside shared memory");
  return reinterpret_cast<uint8_t*>(shared.get()) + (address - kSharedStart);
}

uint64_t Shuffle(uint64_t value, unsigned from) {
  struct Operands {
    uint64_t brought, from, taken;
  } own{value, from, 0};
  block->Together(
      [](Fiber* const* lanes) {
        auto of = [&](int lane) { return static_cast<Operands*>(lanes[lane]->operands); };
        for (int lane = 0; lane < kLanes; ++lane) of(lane)->taken = of(of(lane)->from)->brought;
      },
      &own);
  return own.taken;
}

}  // namespace emulation

int __syncthreads_count(int holds) { return emulation::block->Synchronise(holds); }
