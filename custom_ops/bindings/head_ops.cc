// A draft head's ops. predictor/ops/head.py says what each computes.
#include "bindings/on_cpu.h"
#include "cpu/head.h"

namespace predictor::bindings {
namespace {

constexpr size_t kFixedWeights = 6;  // before the layers' own
constexpr int kMostGuesses = 1024;

std::vector<Tensor> HeadBlocks(const Tensor& hidden, const std::vector<Tensor>& weights,
                               const std::vector<int>& tokens, int vocab_size, float epsilon, int isa,
                               int threads) {
  Require(weights.size() >= kFixedWeights && weights.size() % 2 == 0, "weights", "has the wrong length");
  cpu::HeadBlocksJob job{};
  job.hidden = Floats(hidden, "hidden", {static_cast<int64_t>(tokens.size()), kAnySize, kAnySize});
  job.rows = Size(hidden, 0);
  job.depths = Size(hidden, 1);
  job.hidden_size = Size(hidden, 2);
  job.embedding = AsMatrix(weights[0], "embedding", vocab_size, job.hidden_size);
  for (int token : tokens) Require(token >= 0 && token < vocab_size, "tokens", "holds an index out of range");
  job.tokens = tokens.data();
  const int64_t inputs = (job.depths + int64_t{1}) * job.hidden_size;
  job.mean = Floats(weights[1], "mean", {inputs});
  job.scale = Floats(weights[2], "scale", {inputs});
  job.slot_bias = Floats(weights[5], "slot_bias", {kAnySize, kAnySize});
  Require(weights[5].numel() <= kLongestAxis, "slot_bias", "is too large");
  const int width = job.width = Size(weights[5], 1);
  job.block = Size(weights[5], 0);
  job.input = AsMatrix(weights[3], "input", width, inputs);
  job.slots = AsMatrix(weights[4], "slots", weights[5].numel(), width);
  for (size_t i = kFixedWeights; i < weights.size(); i += 2) {
    job.layers.push_back(
        {AsMatrix(weights[i], "gate_up", 2 * width, width), AsMatrix(weights[i + 1], "down", width, width)});
  }
  job.epsilon = epsilon;
  Tensor out = Empty({int64_t{job.rows} * job.block, width});
  job.out = out.data<float>();
  Cpu cpu = Cpu::Take(isa, threads);
  cpu::HeadBlocks(job, cpu.kernels, cpu.team);
  return {out};
}

std::vector<Tensor> HeadGuesses(const Tensor& blocks, const Tensor& token_bias, const Tensor& output,
                                const Tensor& vocabulary, const std::vector<int>& places, int top_count,
                                int isa, int threads) {
  cpu::HeadGuessesJob job{};
  job.blocks = Floats(blocks, "blocks", {kAnySize, kAnySize});
  job.width = Size(blocks, 1);
  job.vocabulary = Data<int32_t>(vocabulary, "vocabulary", DataType::INT32, {kAnySize});
  job.listed = Size(vocabulary, 0);
  job.token_bias = Floats(token_bias, "token_bias", {job.listed + 1, job.width});
  job.output = AsMatrix(output, "output", job.listed + 1, job.width);
  Require(!places.empty() && places.size() % 2 == 0, "places", "must be pairs");
  for (size_t i = 0; i < places.size(); ++i) {
    Require(places[i] >= 0 && places[i] < Size(i % 2 ? token_bias : blocks, 0), "places",
            "holds an index out of range");
  }
  job.places = places.data();
  job.rows = static_cast<int>(places.size() / 2);
  Require(top_count >= 1 && top_count <= kMostGuesses, "top_count", "is out of range");
  job.top_count = top_count;
  Tensor out = Empty({job.rows, 1 + top_count, sizeof(Entry) / sizeof(double)}, DataType::FLOAT64);
  job.out = reinterpret_cast<Entry*>(out.data<double>());
  Cpu cpu = Cpu::Take(isa, threads);
  cpu::HeadGuesses(job, cpu.kernels, cpu.team);
  return {out};
}

}  // namespace
}  // namespace predictor::bindings

PD_BUILD_OP(predictor_head_blocks)
    .Inputs({"hidden", paddle::Vec("weights")})
    .Outputs({"blocks"})
    .Attrs({"tokens: std::vector<int>", "vocab_size: int", "epsilon: float", "isa: int", "threads: int"})
    .SetKernelFn(GUARDED_KERNEL(HeadBlocks));

PD_BUILD_OP(predictor_head_guesses)
    .Inputs({"blocks", "token_bias", "output", "vocabulary"})
    .Outputs({"guesses"})
    .Attrs({"places: std::vector<int>", "top_count: int", "isa: int", "threads: int"})
    .SetKernelFn(GUARDED_KERNEL(HeadGuesses));
