// Ops that use the paged KV cache. predictor/ops/interface.py says what each computes.
#include <cstring>

#include "bindings/cache_checks.h"
#include "bindings/on_cpu.h"
#include "cpu/decoder.h"

namespace predictor::bindings {
namespace {

std::vector<Tensor> Attention(const Tensor& qkv, const Tensor& frequencies, const Tensor& rows,
                              const Tensor& tables, const Tensor& extras, Tensor& storage, int layer,
                              int heads, int window, int isa, int threads) {
  const Cache cache = AsCache(storage);
  const int head_dim = HeadSize(frequencies, heads, cache);
  const float* values = Floats(qkv, "qkv", {kAnySize, (heads + 2 * cache.kv_heads) * head_dim});
  const Plan plan = AsPlan(rows, tables, extras, cache, Size(qkv, 0));
  Require(layer >= 0 && layer < cache.layers, "layer", "is not in the cache");
  const AttentionVariant variant{nullptr, nullptr, 0, AsWindow(window)};
  const std::vector<float> rotations = cpu::Rotations(plan, frequencies.data<float>(), head_dim);
  Tensor out = Empty({plan.row_count, heads * head_dim});
  Cpu cpu = Cpu::Take(isa, threads);
  cpu.kernels.attention(
      {values, rotations.data(), plan, cache, layer, heads, head_dim, out.data<float>(), variant}, cpu.team);
  return {out};
}

std::vector<Tensor> Layers(const Tensor& hidden, const std::vector<Tensor>& weights,
                           const Tensor& frequencies, const Tensor& rows, const Tensor& tables,
                           const Tensor& extras, Tensor& storage, int first_layer, int heads,
                           int intermediate_size, float epsilon, const std::vector<int>& parts,
                           const std::vector<int>& windows, int isa, int threads) {
  const float* input = Floats(hidden, "hidden", {kAnySize, kAnySize});
  const Cache cache = AsCache(storage);
  const int size = Size(hidden, 1), head_dim = HeadSize(frequencies, heads, cache);
  const Plan plan = AsPlan(rows, tables, extras, cache, Size(hidden, 0));
  auto layers = AsLayers(weights, parts, windows, cache, first_layer, size, intermediate_size, heads,
                         head_dim, epsilon);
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
    .Attrs({"layer: int", "heads: int", "window: int", "isa: int", "threads: int"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(GUARDED_KERNEL(Attention));

PD_BUILD_OP(predictor_layers)
    .Inputs({"hidden", paddle::Vec("weights"), "frequencies", "rows", "tables", "extras", "cache"})
    .Outputs({"out", "written"})
    .Attrs({"first_layer: int", "heads: int", "intermediate_size: int", "epsilon: float",
            "parts: std::vector<int>", "windows: std::vector<int>", "isa: int", "threads: int"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(GUARDED_KERNEL(Layers));

PD_BUILD_OP(predictor_move_slots)
    .Inputs({"cache", "moves"})
    .Outputs({"written"})
    .Attrs({"isa: int", "threads: int"})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(GUARDED_KERNEL(MoveSlots));
