// All the PTX in the project, one instruction to a function. The tests' emulation replaces this file.
//
// There are two paths. Hopper's needs sm_90a; the portable one uses only what sm_80 has.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define ON_DEVICE __device__ __forceinline__

namespace predictor::cuda {

// Each architecture's code holds one path, and the kernels of the other are empty.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define PREDICTOR_HOPPER true
#define PREDICTOR_BARRIER_TEST "try_wait"
#else
#define PREDICTOR_HOPPER false
#define PREDICTOR_BARRIER_TEST "test_wait"
#endif
constexpr bool HasPath(bool is_hopper) { return is_hopper == PREDICTOR_HOPPER; }
ON_DEVICE bool RunsHopperCode() { return PREDICTOR_HOPPER; }

ON_DEVICE uint8_t* DynamicShared() {
  extern __shared__ __align__(128) uint8_t memory[];
  return memory;
}
ON_DEVICE uint32_t Shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Programmatic dependent launch; see Device::Chain.
ON_DEVICE void LetNextKernelStart() {
  if constexpr (PREDICTOR_HOPPER) asm volatile("griddepcontrol.launch_dependents;");
}
ON_DEVICE void AwaitEarlierKernels() {
  if constexpr (PREDICTOR_HOPPER) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// (word & kMask) | kBits
template <uint32_t kMask, uint32_t kBits>
ON_DEVICE uint32_t MaskAndSet(uint32_t word) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(kMask), "n"(kBits));
  return word;
}

ON_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Asynchronous copies of one thread, from global to shared memory. With `bytes` 0 it writes zeros.
ON_DEVICE void CopySixteen(uint32_t to, const void* from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
template <int kBytes>  // 4 or 8
ON_DEVICE void CopyFew(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(bytes)
               : "memory");
}
ON_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
ON_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A barrier's phase ends when it has had `count` arrivals, and all the bytes that it was told to expect.
ON_DEVICE void InitBarrier(uint32_t barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
ON_DEVICE void Arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}
ON_DEVICE void ArriveAfterCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
// Until the phase of this parity has ended.
ON_DEVICE void Await(uint32_t barrier, int parity) {
  uint32_t is_done;
  do {
    asm volatile("{ .reg .pred p; mbarrier." PREDICTOR_BARRIER_TEST
                 ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(is_done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
  } while (!is_done);
}

// Four 8 x 8 matrices of 16-bit values; lane 8i + r gives the address of row r of matrix i.
ON_DEVICE void LoadMatrices(uint32_t* to, uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}
ON_DEVICE void LoadTransposed(uint32_t* to, uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

// A warp's product of a 16 x 16 A and a 16 x 8 B, in float16 or bfloat16, added onto `d`.
// With g = lane / 4 and t = lane % 4, and k counted in pairs, a lane holds
//   a = A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4]
//   b = B[t][g], B[t + 4][g]
//   d = D[g][2t], D[g][2t + 1], D[g + 8][2t], D[g + 8][2t + 1]
#define PREDICTOR_WARP_PRODUCT(type)                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <bool kIsHalf>
ON_DEVICE void WarpMultiply(float* d, const uint32_t* a, const uint32_t* b) {
  if constexpr (kIsHalf) {
    PREDICTOR_WARP_PRODUCT("f16");
  } else {
    PREDICTOR_WARP_PRODUCT("bf16");
  }
}

// What follows is Hopper's alone.

// Makes new barriers visible to the unit that does bulk copies.
ON_DEVICE void PublishBarriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
ON_DEVICE void ArriveExpecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
ON_DEVICE void CopyBulk(uint32_t to, const void* from, int bytes, uint32_t barrier, bool is_read_once) {
  uint64_t policy;
  if (is_read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// WarpMultiply for kColumns / 8 tiles in each of a warpgroup's four warps, with B in shared memory. It is
// asynchronous. If not `adds`, d starts at zero.
// clang-format off
#define PREDICTOR_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define PREDICTOR_D16(i) PREDICTOR_D4(i), PREDICTOR_D4(i + 4), PREDICTOR_D4(i + 8), PREDICTOR_D4(i + 12)
#define PREDICTOR_D32(i) PREDICTOR_D16(i), PREDICTOR_D16(i + 16)
#define PREDICTOR_D64(i) PREDICTOR_D32(i), PREDICTOR_D32(i + 32)
#define PREDICTOR_D128(i) PREDICTOR_D64(i), PREDICTOR_D64(i + 64)
#define PREDICTOR_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define PREDICTOR_THIRTY(a, b, c) PREDICTOR_TEN(a) PREDICTOR_TEN(b) PREDICTOR_TEN(c)
#define PREDICTOR_SIXTY PREDICTOR_THIRTY(, 1, 2) PREDICTOR_THIRTY(3, 4, 5)
#define PREDICTOR_GROUP_PRODUCT(type, columns, sums, flag, operands)                                       \
  if constexpr (kColumns == columns)                                                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #columns \
                 "k16.f32." type "." type " {" operands ", p, 1, 1, 0; }"                                  \
                 : sums(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(adds))
#define PREDICTOR_GROUP_PRODUCTS(type)                                                     \
  PREDICTOR_GROUP_PRODUCT(type, 32, PREDICTOR_D16, 21,                                     \
      PREDICTOR_TEN() "%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20");                 \
  PREDICTOR_GROUP_PRODUCT(type, 64, PREDICTOR_D32, 37,                                     \
      PREDICTOR_THIRTY(, 1, 2) "%30,%31}, {%32,%33,%34,%35}, %36");                        \
  PREDICTOR_GROUP_PRODUCT(type, 128, PREDICTOR_D64, 69,                                    \
      PREDICTOR_SIXTY "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68");                         \
  PREDICTOR_GROUP_PRODUCT(type, 256, PREDICTOR_D128, 133,                                  \
      PREDICTOR_SIXTY PREDICTOR_THIRTY(6, 7, 8) PREDICTOR_THIRTY(9, 10, 11)                \
      "%120,%121,%122,%123,%124,%125,%126,%127}, {%128,%129,%130,%131}, %132")
// clang-format on
template <bool kIsHalf, int kColumns>
ON_DEVICE void GroupMultiply(float* d, const uint32_t* a, uint64_t descriptor, int adds) {
  if constexpr (kIsHalf) {
    PREDICTOR_GROUP_PRODUCTS("f16");
  } else {
    PREDICTOR_GROUP_PRODUCTS("bf16");
  }
}
ON_DEVICE void BeginGroup() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ON_DEVICE void CommitGroup() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
ON_DEVICE void AwaitGroups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
// Keeps the compiler from moving a register's uses across BeginGroup or AwaitGroups.
ON_DEVICE void Pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
ON_DEVICE void Pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// For a block of three warpgroups with 168 registers a thread: one gives, and two take.
ON_DEVICE void GiveUpRegisters() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
ON_DEVICE void TakeRegisters() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

}  // namespace predictor::cuda
