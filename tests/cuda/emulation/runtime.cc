// The scheduler, the stream and the tensor cores of the emulation. x86-64 only.
//
// A warp runs as far as it can before the next one starts, so code that lacks a barrier reads too early or
// too late in one of the two orders.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cuda/tensor_cores.h"
#include "cuda_fp16.h"

dim3 threadIdx, blockIdx, gridDim;

// Tests set and read this through ctypes.
struct Controls {
  int64_t is_reversed;
  int64_t is_deferred;  // work waits for a synchronisation, as late as a GPU may do it
  int64_t free_bytes;
  int64_t allocations, synchronisations, fetched_bytes;
};
__attribute__((visibility("default"))) Controls emulation_controls = {0, 0, 1 << 30, 0, 0, 0};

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
namespace {

constexpr int kLanes = 32, kMostThreads = 1024, kStackWords = 8192 + 8;
enum Wait { kForWarp, kForBlock, kDone };

struct Fiber {
  void* stack;
  Wait wait;
} fibers[kMostThreads];
void* scheduler;
const std::function<void()>* running;
std::vector<std::function<void()>> queued;
// Two sets, used in turn: a lane may bring its next value before the others have read its last.
Slot slots[2][kLanes];
int turn;

void Pause(Wait wait) {
  fibers[threadIdx.x].wait = wait;
  SwitchStack(&fibers[threadIdx.x].stack, scheduler);
}

void FiberMain() {
  for (;;) {
    (*running)();
    Pause(kDone);
  }
}

void Resume(int thread) {
  if (!fibers[thread].stack) {
    void** top = static_cast<void**>(std::calloc(kStackWords, sizeof(void*))) + kStackWords;
    top[-2] = reinterpret_cast<void*>(FiberMain);
    fibers[thread].stack = top - 8;
  }
  threadIdx.x = thread;
  SwitchStack(&scheduler, fibers[thread].stack);
}

int InOrder(int index, int count) { return emulation_controls.is_reversed ? count - 1 - index : index; }

Wait Agreed(int first, int count) {
  for (int thread = first; thread < first + count; ++thread) {
    if (fibers[thread].wait == fibers[first].wait) continue;
    std::fputs("emulation: threads diverged at a barrier or a shuffle\n", stderr);
    std::abort();
  }
  return fibers[first].wait;
}

void RunBlock(int threads) {
  do {
    for (int warp = 0; warp < threads / kLanes; ++warp) {
      const int first = InOrder(warp, threads / kLanes) * kLanes;
      do {
        turn ^= 1;
        for (int lane = 0; lane < kLanes; ++lane) Resume(first + InOrder(lane, kLanes));
      } while (Agreed(first, kLanes) == kForWarp);
    }
  } while (Agreed(0, threads) == kForBlock);
}

cudaError_t Enqueue(std::function<void()> work) {
  if (emulation_controls.is_deferred) {
    queued.push_back(std::move(work));
  } else {
    work();
  }
  return cudaSuccess;
}

// PTX's "Matrix Fragments for mma.m16n8k16" and "m16n8k32", where a register holds kPacked values along k.
template <int kPacked, typename Sum, typename Decode>
void Multiply(Sum (&sums)[4], uint4 a, uint2 b, Decode decode) {
  const Slot own = {a.x, a.y, a.z, a.w, b.x, b.y};
  const Slot* lanes = Exchange(own, sizeof(own));
  const int group = threadIdx.x % kLanes / 4, in_group = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const int row = group + i / 2 * 8, column = in_group * 2 + i % 2;
    for (int k = 0; k < 8 * kPacked; ++k) {
      const int holder = k / kPacked % 4, upper = k / (4 * kPacked), shift = k % kPacked * 32 / kPacked;
      sums[i] += decode(lanes[row % 8 * 4 + holder][row / 8 + 2 * upper] >> shift) *
                 decode(lanes[column * 4 + holder][4 + upper] >> shift);
    }
  }
}

}  // namespace

const Slot* Exchange(const void* data, size_t bytes) {
  Slot* set = slots[turn];
  std::memcpy(set[threadIdx.x % kLanes], data, bytes);
  Pause(kForWarp);
  return set;
}

cudaError_t Launch(dim3 grid, dim3 block, std::function<void()> kernel) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || block.x > kMostThreads ||
      block.x % kLanes) {
    return cudaErrorInvalidConfiguration;
  }
  return Enqueue([=] {
    running = &kernel;
    gridDim = grid;
    const int count = grid.x * grid.y * grid.z;
    for (int index = 0; index < count; ++index) {
      const int at = InOrder(index, count);
      blockIdx = dim3(at % grid.x, at / grid.x % grid.y, at / grid.x / grid.y);
      RunBlock(block.x);
    }
  });
}

}  // namespace emulation

void __syncthreads() { emulation::Pause(emulation::kForBlock); }

cudaError_t cudaMalloc(void** data, size_t bytes) {
  if (bytes > static_cast<size_t>(emulation_controls.free_bytes)) return cudaErrorMemoryAllocation;
  ++emulation_controls.allocations;
  *data = std::memset(std::malloc(bytes), 0xff, bytes);  // NaN in every float type
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  cudaStreamSynchronize(nullptr);
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) emulation_controls.fetched_bytes += bytes;
  return emulation::Enqueue([=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  ++emulation_controls.synchronisations;
  for (const auto& work : emulation::queued) work();
  emulation::queued.clear();
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = emulation_controls.free_bytes;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

namespace predictor::cuda {

void MultiplyBfloat16(float (&sums)[4], uint4 a, uint2 b) {
  emulation::Multiply<2>(sums, a, b, [](uint32_t bits) { return __uint_as_float(bits << 16); });
}

void MultiplyFloat16(float (&sums)[4], uint4 a, uint2 b) {
  emulation::Multiply<2>(sums, a, b, [](uint32_t bits) { return __half2float(__ushort_as_half(bits)); });
}

void MultiplyInt8(int (&sums)[4], uint4 a, uint2 b) {
  emulation::Multiply<4>(sums, a, b, [](uint32_t bits) { return static_cast<int8_t>(bits); });
}

}  // namespace predictor::cuda
