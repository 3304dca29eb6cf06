// PTX's cp.async, cp.async.bulk and mbarrier.
//
// A copy is as unhelpful as the manual allows. It reads its source and spoils its target at once, and lands
// only when something has waited for it.
#include <algorithm>

#include "block.h"
#include "cuda/ptx.h"

using namespace emulation;

namespace {

// Only dynamic shared memory has real addresses. A barrier's is just a name.
constexpr uint32_t kStaticAddress = 1U << 31;

Barrier& BarrierAt(uint32_t address) {
  Require(block->barriers.count(address), "a barrier was not initialised");
  return block->barriers[address];
}

void Update(Barrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes;
  Require(barrier.pending >= 0, "a barrier had too many arrivals");
  Require(std::abs(barrier.bytes) < 1 << 20, "a barrier counts too many bytes");
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.count, barrier.parity ^= 1;
  block->has_freed_waiters = true;
}

// The thread's first `count` copies.
void Land(Fiber& fiber, size_t count) {
  for (; fiber.landed < count; ++fiber.landed, fiber.copies.pop_front())
    std::memcpy(fiber.copies.front().to, fiber.copies.front().bytes, fiber.copies.front().size);
}

size_t Issued(const Fiber& fiber) { return fiber.landed + fiber.copies.size(); }

void RequireHopper() { Require(emulation_controls.is_hopper, "an instruction needs sm_90"); }

}  // namespace

void emulation::AwaitCopies(size_t pending) {
  Fiber& fiber = block->fiber();
  for (; fiber.copy_groups.size() > pending; fiber.copy_groups.pop_front())
    Land(fiber, fiber.copy_groups.front());
}

namespace predictor::cuda {

uint8_t* DynamicShared() { return reinterpret_cast<uint8_t*>(block->shared.get()); }

uint32_t Shared(const void* pointer) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  const uintptr_t offset = address - reinterpret_cast<uintptr_t>(DynamicShared());
  return offset < block->kernel.shared_bytes ? kSharedStart + offset : kStaticAddress | address;
}

void Copy(uint32_t to, const void* from, int size, int bytes) {
  Require(reinterpret_cast<uintptr_t>(from) % size == 0, "cp.async's source is not aligned to its size");
  SmallCopy& copy = block->fiber().copies.emplace_back(SmallCopy{block->SharedAt(to, size), size, {}});
  std::memcpy(copy.bytes, from, bytes);
  std::memset(copy.to, 0xff, size);
}

void CommitCopies() { block->fiber().copy_groups.push_back(Issued(block->fiber())); }

void InitBarrier(uint32_t barrier, int count) { block->barriers[barrier] = {count, count}; }

void Arrive(uint32_t barrier) { Update(BarrierAt(barrier), 1, 0); }

void ArriveAfterCopies(uint32_t barrier) {
  block->in_flight.push_back([&fiber = block->fiber(), count = Issued(block->fiber()), barrier] {
    Land(fiber, count);
    Arrive(barrier);
  });
}

void Await(uint32_t barrier, int parity) {
  Fiber& fiber = block->fiber();
  fiber.barrier = &BarrierAt(barrier), fiber.parity = parity;
  if (fiber.barrier->parity == parity) block->Pause(Fiber::kAtBarrier);
}

void PublishBarriers() {
  RequireHopper();
  for (auto& [_, barrier] : block->barriers) barrier.is_published = true;
}

void ArriveExpecting(uint32_t barrier, int bytes) {
  RequireHopper();
  Update(BarrierAt(barrier), 1, bytes);
}

void CopyBulk(uint32_t to, const void* from, int bytes, uint32_t barrier, bool) {
  RequireHopper();
  Require(BarrierAt(barrier).is_published, "a bulk copy's barrier lacks a proxy fence");
  Require(reinterpret_cast<uintptr_t>(from) % 16 == 0 && bytes % 16 == 0, "a bulk copy is not aligned");
  uint8_t* target = block->SharedAt(to, bytes);
  std::vector<uint8_t> read(bytes);
  std::memcpy(read.data(), from, bytes);
  std::memset(target, 0xff, bytes);
  block->in_flight.push_back([target, read = std::move(read), barrier] {
    std::copy(read.begin(), read.end(), target);
    Update(BarrierAt(barrier), 0, -static_cast<int>(read.size()));
  });
}

}  // namespace predictor::cuda
