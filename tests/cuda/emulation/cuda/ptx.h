// Stands in for custom_ops/cuda/ptx.h. It has both paths; the emulated card decides which one runs.
#pragma once

#include "cuda_runtime.h"

#define ON_DEVICE inline

namespace emulation {

void AwaitCopies(size_t pending);
void WarpMultiply(bool is_half, float* d, const uint32_t* a, const uint32_t* b);
void GroupMultiply(bool is_half, int columns, float* d, const uint32_t* a, uint64_t descriptor, bool adds);
void AwaitGroups(size_t pending);

}  // namespace emulation

namespace predictor::cuda {

constexpr bool HasPath(bool) { return true; }
bool RunsHopperCode();

uint8_t* DynamicShared();
uint32_t Shared(const void* pointer);
void LetNextKernelStart();
void AwaitEarlierKernels();

template <uint32_t kMask, uint32_t kBits>
uint32_t MaskAndSet(uint32_t word) {
  // lop3's table is the function's value at (0xf0, 0xcc, 0xaa).
  static_assert(((0xf0 & 0xcc) | 0xaa) == 0xea);
  return (word & kMask) | kBits;
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }

void Copy(uint32_t to, const void* from, int size, int bytes);
inline void CopySixteen(uint32_t to, const void* from, int bytes = 16) { Copy(to, from, 16, bytes); }
template <int kBytes>
void CopyFew(uint32_t to, const void* from, int bytes) {
  Copy(to, from, kBytes, bytes);
}
void CommitCopies();
template <int kPending>
void AwaitCopies() {
  emulation::AwaitCopies(kPending);
}

void InitBarrier(uint32_t barrier, int count);
void Arrive(uint32_t barrier);
void ArriveAfterCopies(uint32_t barrier);
void Await(uint32_t barrier, int parity);

void LoadMatrices(uint32_t* to, uint32_t from);
void LoadTransposed(uint32_t* to, uint32_t from);
template <bool kIsHalf>
void WarpMultiply(float* d, const uint32_t* a, const uint32_t* b) {
  emulation::WarpMultiply(kIsHalf, d, a, b);
}

void PublishBarriers();
void ArriveExpecting(uint32_t barrier, int bytes);
void CopyBulk(uint32_t to, const void* from, int bytes, uint32_t barrier, bool is_read_once);

template <bool kIsHalf, int kColumns>
void GroupMultiply(float* d, const uint32_t* a, uint64_t descriptor, int adds) {
  emulation::GroupMultiply(kIsHalf, kColumns, d, a, descriptor, adds);
}
void BeginGroup();
void CommitGroup();
template <int kPending>
void AwaitGroups() {
  emulation::AwaitGroups(kPending);
}
inline void Pin(uint32_t&) {}
inline void Pin(float&) {}

void GiveUpRegisters();
void TakeRegisters();

}  // namespace predictor::cuda
