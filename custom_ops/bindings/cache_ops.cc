// Ops that use the paged KV cache. predictor/ops/interface.py says what each computes.
#include <algorithm>
#include <cstring>

#include "bindings/checks.h"
#include "cpu/decoder.h"

namespace predictor::bindings {
namespace {

constexpr int kTensorsPerLayer = 6;

// [blocks, layers, KV heads, pages in a block, keys and values of a page, padded head size]
Cache AsCache(const Tensor& tensor) {
  const bool is_half = tensor.dtype() == DataType::FLOAT16;
  void* data = Data<void>(tensor, "cache", is_half ? DataType::FLOAT16 : DataType::FLOAT32,
                          {kAnySize, kAnySize, kAnySize, kAnySize, 2 * kPageTokens, kAnySize});
  const Cache cache{
      data, is_half, Size(tensor, 0), Size(tensor, 1), Size(tensor, 2), Size(tensor, 3), Size(tensor, 5)};
  Require(cache.padded_dim % 16 == 0 && cache.padded_dim <= kLargestHead, "cache", "has the wrong head size");
  Require(static_cast<int64_t>(cache.blocks) * cache.block_pages <= kLongestAxis / kPageTokens, "cache",
          "has too many slots");
  return cache;
}

Plan AsPlan(const Tensor& rows, const Tensor& tables, const Tensor& extras, const Cache& cache,
            int row_count) {
  Plan plan{};
  plan.rows = Data<Row>(rows, "rows", DataType::INT32, {row_count, sizeof(Row) / sizeof(int32_t)});
  plan.row_count = row_count;
  plan.tables = Indices(tables, "tables", {kAnySize, kAnySize}, cache.blocks);
  plan.table_width = Size(tables, 1);
  const int64_t slots = std::min(kLongestAxis, static_cast<int64_t>(plan.table_width) * cache.BlockTokens());
  plan.extras = Indices(extras, "extras", {kAnySize}, slots);
  for (const Row* row = plan.rows; row != plan.rows + row_count; ++row) {
    Require(row->sequence >= 0 && row->sequence < Size(tables, 0), "rows", "names a missing sequence");
    Require(row->slot >= 0 && row->slot < slots && row->prefix >= 0 && row->prefix <= slots, "rows",
            "reaches past its block table");
    Require(row->extra_start >= 0 && row->extra_count >= 0 &&
                row->extra_count <= Size(extras, 0) - row->extra_start,
            "rows", "reaches past the extra slots");
    Require(row->Length() > 0, "rows", "has a row that sees nothing");
  }
  return plan;
}

// Checks the heads against the cache, and returns their size.
int HeadSize(const Tensor& frequencies, int heads, const Cache& cache) {
  Floats(frequencies, "frequencies", {kAnySize});
  const int head_dim = 2 * Size(frequencies, 0);
  Require(RoundUp(head_dim, 16) == cache.padded_dim, "frequencies", "does not match the cache's head size");
  Require(heads > 0 && heads <= kLongestAxis / kLargestHead && heads % cache.kv_heads == 0, "heads",
          "must be a multiple of the KV heads");
  return head_dim;
}

std::vector<Tensor> Attention(const Tensor& qkv, const Tensor& frequencies, const Tensor& rows,
                              const Tensor& tables, const Tensor& extras, Tensor& storage, int layer,
                              int heads, int isa, int threads) {
  const Cache cache = AsCache(storage);
  const int head_dim = HeadSize(frequencies, heads, cache);
  const float* values = Floats(qkv, "qkv", {kAnySize, (heads + 2 * cache.kv_heads) * head_dim});
  const Plan plan = AsPlan(rows, tables, extras, cache, Size(qkv, 0));
  Require(layer >= 0 && layer < cache.layers, "layer", "is not in the cache");
  const std::vector<float> rotations = cpu::Rotations(plan, frequencies.data<float>(), head_dim);
  Tensor out = Empty({plan.row_count, heads * head_dim});
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.attention({values, rotations.data(), plan, cache, layer, heads, head_dim, out.data<float>()},
                        cpu.team);
  return {out};
}

std::vector<Tensor> Layers(const Tensor& hidden, const std::vector<Tensor>& weights,
                           const Tensor& frequencies, const Tensor& rows, const Tensor& tables,
                           const Tensor& extras, Tensor& storage, int first_layer, int heads,
                           int intermediate_size, float epsilon, int isa, int threads) {
  const float* input = Floats(hidden, "hidden", {kAnySize, kAnySize});
  const Cache cache = AsCache(storage);
  const int size = Size(hidden, 1), head_dim = HeadSize(frequencies, heads, cache);
  const Plan plan = AsPlan(rows, tables, extras, cache, Size(hidden, 0));
  const int count = static_cast<int>(weights.size()) / kTensorsPerLayer;
  Require(weights.size() % kTensorsPerLayer == 0, "weights", "must hold six tensors a layer");
  Require(first_layer >= 0 && first_layer <= cache.layers - count, "first_layer", "is not in the cache");
  std::vector<cpu::Layer> layers;
  layers.reserve(count);
  for (auto six = weights.begin(); six != weights.end(); six += kTensorsPerLayer) {
    layers.push_back({Floats(six[0], "attention_norm", {size}),
                      AsMatrix(six[1], "qkv", (heads + 2 * cache.kv_heads) * head_dim, size),
                      AsMatrix(six[2], "attention_out", size, heads * head_dim),
                      Floats(six[3], "mlp_norm", {size}),
                      AsMatrix(six[4], "gate_up", 2 * static_cast<int64_t>(intermediate_size), size),
                      AsMatrix(six[5], "down", size, intermediate_size)});
  }
  Tensor out = Empty({plan.row_count, size});
  std::memcpy(out.data<float>(), input, out.numel() * sizeof(float));
  Cpu cpu = Cpu::Take(isa, threads);
  cpu::RunLayers({out.data<float>(), size, intermediate_size, heads, head_dim, epsilon,
                  frequencies.data<float>(), std::move(layers), first_layer, plan, cache},
                 cpu.kernels, cpu.team);
  return {out};
}

void MoveSlots(Tensor& storage, const Tensor& moves, int isa, int threads) {
  const Cache cache = AsCache(storage);
  const int32_t* slots = Indices(moves, "moves", {kAnySize, 2}, cache.blocks * cache.BlockTokens());
  Cpu cpu = Cpu::Take(isa, threads);
  cpu::MoveSlots(cache, reinterpret_cast<const Move*>(slots), Size(moves, 0), cpu.team);
}

}  // namespace
}  // namespace predictor::bindings

PD_BUILD_OP(predictor_attention)
    .Inputs({"qkv", "frequencies", "rows", "tables", "extras", "cache"})
    .Outputs({"out", "written"})
    .Attrs({"layer: int", "heads: int", "isa: int", "threads: int"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(PD_KERNEL(predictor::bindings::Attention));

PD_BUILD_OP(predictor_layers)
    .Inputs({"hidden", paddle::Vec("weights"), "frequencies", "rows", "tables", "extras", "cache"})
    .Outputs({"out", "written"})
    .Attrs({"first_layer: int", "heads: int", "intermediate_size: int", "epsilon: float", "isa: int",
            "threads: int"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(PD_KERNEL(predictor::bindings::Layers));

PD_BUILD_OP(predictor_move_slots)
    .Inputs({"cache", "moves"})
    .Outputs({"written"})
    .Attrs({"isa: int", "threads: int"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(PD_KERNEL(predictor::bindings::MoveSlots));
