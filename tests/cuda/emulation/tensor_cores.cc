// PTX's ldmatrix, mma.sync and wgmma, with the fragments and the descriptor of its manual.
//
// Hardware adds 16 products at once, so here they are summed before they meet the running sum: a change in
// how k is grouped or ordered changes the bits. wgmma does nothing until it is waited for.
#include <array>

#include "block.h"
#include "cuda/ptx.h"
#include "cuda_fp16.h"

using namespace emulation;

namespace {

using Eight = float __attribute__((vector_size(32)));
using A = float[16][16];  // [row][k]
using B = Eight[16];      // [k][column]

const auto kHalves = [] {
  std::array<float, 1 << 16> values;
  for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = __ushort_as_half(bits);
  return values;
}();

float Decode(bool is_half, uint16_t bits) { return is_half ? kHalves[bits] : __uint_as_float(bits << 16); }

struct Operands {
  bool is_half;
  float* d;
  const uint32_t *a, *b;
  uint64_t descriptor;
  int columns;
  bool adds;
};

const Operands& OperandsOf(const Fiber* lane) { return *static_cast<const Operands*>(lane->operands); }

// A lane's element i, of 8, is in row g + 8 (i / 2 % 2) and column 2t + i % 2 + 8 (i / 4).
void PlaceA(A& a, int lane, bool is_half, const uint32_t* fragment) {
  for (int i = 0; i < 8; ++i)
    a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
        Decode(is_half, fragment[i / 2] >> i % 2 * 16);
}

// `sums_of(lane)` is the lane's four: rows g and g + 8, columns 2t and 2t + 1.
template <typename SumsOf>
void Multiply(const A& a, const B& b, bool adds, const SumsOf& sums_of) {
  for (int row = 0; row < 16; ++row) {
    Eight dots{};
    for (int k = 0; k < 16; ++k) dots += a[row][k] * b[k];
    for (int column = 0; column < 8; ++column) {
      float& sum = sums_of(row % 8 * 4 + column / 2)[row / 8 * 2 + column % 2];
      sum = (adds ? sum : 0) + dots[column];
    }
  }
}

struct MatrixLoad {
  uint32_t* to;
  uint32_t from;
};

template <bool kTransposes>
void LoadFour(Fiber* const* lanes) {
  auto of = [&](int lane) { return static_cast<MatrixLoad*>(lanes[lane]->operands); };
  uint16_t rows[kLanes][8];
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(rows[lane], block->SharedAt(of(lane)->from, 16), 16);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int g = lane / 4, t = lane % 4 * 2;
      auto at = [&](int next) -> uint32_t {
        return kTransposes ? rows[8 * i + t + next][g] : rows[8 * i + g][t + next];
      };
      of(lane)->to[i] = at(0) | at(1) << 16;
    }
  }
}

// B is K-major, unswizzled: core matrices of 8 columns by 8 k, the leading offset apart along k and the
// stride offset apart along the columns.
void MultiplyFromShared(const std::array<Operands, kLanes>& lanes, const A& a) {
  const Operands& first = lanes[0];
  auto field = [&](int bit) { return static_cast<uint32_t>(first.descriptor >> bit & 0x3fff) << 4; };
  Require(!(first.descriptor & ~0x3fff3fff3fffULL),
          "a descriptor has a swizzle, an offset or a reserved bit");
  for (int tile = 0; tile < first.columns / 8; ++tile) {
    B b;
    for (int half = 0; half < 2; ++half) {
      uint16_t core[8][8];
      std::memcpy(core, block->SharedAt(field(0) + half * field(16) + tile * field(32), 128), 128);
      for (int i = 0; i < 64; ++i) b[8 * half + i % 8][i / 8] = Decode(first.is_half, core[i / 8][i % 8]);
    }
    Multiply(a, b, first.adds, [&](int lane) { return lanes[lane].d + 4 * tile; });
  }
}

void IssueGroupProduct(Fiber* const* fibers) {
  Require(emulation_controls.is_hopper, "wgmma needs sm_90a");
  Require(threadIdx.x / 128 < blockDim.x / 128, "wgmma needs a whole warpgroup");
  Require(block->warp().is_fenced, "wgmma's registers were not fenced");
  std::array<Operands, kLanes> lanes;
  std::array<uint32_t[4], kLanes> issued;
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = OperandsOf(fibers[lane]);
    Require(lanes[lane].descriptor == lanes[0].descriptor, "a warp's descriptors differ");
    std::memcpy(issued[lane], lanes[lane].a, 16);
  }
  block->warp().groups.back().push_back([lanes, issued] {
    A a;
    for (int lane = 0; lane < kLanes; ++lane) {
      Require(!std::memcmp(issued[lane], lanes[lane].a, 16), "wgmma's A changed before it was waited for");
      PlaceA(a, lane, lanes[0].is_half, issued[lane]);
    }
    MultiplyFromShared(lanes, a);
  });
}

void RequireThreeGroups() {
  Require(emulation_controls.is_hopper && blockDim.x == 3 * 128,
          "setmaxnreg's counts are for three warpgroups");
}

}  // namespace

void emulation::WarpMultiply(bool is_half, float* d, const uint32_t* a, const uint32_t* b) {
  Operands own{is_half, d, a, b, 0, 8, true};
  block->Together(
      [](Fiber* const* lanes) {
        A a;
        B b;
        for (int lane = 0; lane < kLanes; ++lane) {
          const Operands& own = OperandsOf(lanes[lane]);
          PlaceA(a, lane, own.is_half, own.a);
          for (int i = 0; i < 4; ++i)
            b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = Decode(own.is_half, own.b[i / 2] >> i % 2 * 16);
        }
        Multiply(a, b, true, [&](int lane) { return OperandsOf(lanes[lane]).d; });
      },
      &own);
}

void emulation::GroupMultiply(bool is_half, int columns, float* d, const uint32_t* a, uint64_t descriptor,
                              bool adds) {
  Operands own{is_half, d, a, nullptr, descriptor, columns, adds};
  block->Together(IssueGroupProduct, &own);
}

void emulation::AwaitGroups(size_t pending) {
  block->Together(
      [](Fiber* const* lanes) {
        auto& groups = block->warp().groups;
        for (; groups.size() > 1 + *static_cast<size_t*>(lanes[0]->operands); groups.pop_front())
          for (const auto& product : groups.front()) product();
      },
      &pending);
}

namespace predictor::cuda {

void LoadMatrices(uint32_t* to, uint32_t from) {
  MatrixLoad own{to, from};
  block->Together(LoadFour<false>, &own);
}

void LoadTransposed(uint32_t* to, uint32_t from) {
  MatrixLoad own{to, from};
  block->Together(LoadFour<true>, &own);
}

void BeginGroup() {
  block->Together([](Fiber* const*) { block->warp().is_fenced = true; }, nullptr);
}

// Each group here has new A fragments, so each needs its own fence.
void CommitGroup() {
  block->Together([](Fiber* const*) { block->warp().groups.emplace_back(), block->warp().is_fenced = false; },
                  nullptr);
}

void GiveUpRegisters() { RequireThreeGroups(); }
void TakeRegisters() { RequireThreeGroups(); }

}  // namespace predictor::cuda
