// Reads the code of a program, as `Program.code` in predictor/ops/program.py writes it, and checks all of it.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <tuple>

#include "bindings/cache_checks.h"
#include "bindings/recurrence_checks.h"

namespace predictor::bindings {

constexpr int kOutputs = 2;

class ProgramReader {
 public:
  // The first operand is the code. `indices` is lists, each as its length and then its items.
  ProgramReader(const std::vector<Tensor>& operands, const std::vector<int>& indices) : operands_(operands) {
    Require(!operands.empty(), "operands", "is empty");
    word_ = Data<int32_t>(operands[0], "code", DataType::INT32, {kAnySize}, phi::CPUPlace());
    end_ = word_ + operands[0].numel();
    for (size_t at = 0; at < indices.size(); at += 1 + indices[at]) {
      Require(static_cast<size_t>(indices[at]) < indices.size() - at && indices[at] <= kLongestAxis,
              "indices", "is cut short");
      lists_.push_back({indices.data() + at + 1, indices[at]});
    }
  }

  // Paddle fixes the number of an op's results, so one that is absent or has no rows is a single number.
  program::Program Read(std::vector<Tensor>& outputs) {
    program::Value results[kOutputs];
    for (program::Value& result : results) result = Word();
    program_.reserve(InRange(Word(), 1, end_ - word_));
    while (word_ != end_) program_.push_back(ReadInstruction());
    for (program::Value result : results) {
      if (result == program::kNone || !program_[InRange(result, 0, Count() - 1)].rows) {
        outputs.push_back(Empty({1, 1}));
        continue;
      }
      program::Instruction& own = program_[result];
      Require(!own.data, "an output", "is an input or another output");
      outputs.push_back(Empty({own.rows, own.width}));
      own.data = outputs.back().data<float>();
      ++own.readers;
    }
    return std::move(program_);
  }

 private:
  using Instruction = program::Instruction;
  using Value = program::Value;

  struct List {
    const int32_t* items;
    int count;
  };

  Instruction ReadInstruction() {
    const int opcode = Word();
    width_ = InRange(Word(), 1, kLongestAxis);
    using Reader = Instruction (ProgramReader::*)();
    static constexpr Reader kReaders[] = {
        &ProgramReader::ReadInput,   &ProgramReader::ReadEmbed,       &ProgramReader::ReadTake,
        &ProgramReader::ReadLinear,  &ProgramReader::ReadNorm,        &ProgramReader::ReadElementwise,
        &ProgramReader::ReadJoin,    &ProgramReader::ReadAttention,   &ProgramReader::ReadPermute,
        &ProgramReader::ReadExperts, &ProgramReader::ReadConvolution, &ProgramReader::ReadDeltaRule,
        &ProgramReader::ReadTop,     &ProgramReader::ReadLookup};
    return (this->*kReaders[InRange(opcode, 0, std::size(kReaders) - 1)])();
  }

  Instruction ReadInput() {
    const Tensor& tensor = Operand();
    float* data = Data<float>(tensor, "an input", DataType::FLOAT32, {kAnySize, kAnySize});
    Require(Size(tensor, 1) % width_ == 0 && tensor.numel() / width_ <= kLongestAxis, "an input",
            "has the wrong shape");
    return {program::Input{}, static_cast<int>(tensor.numel() / width_), width_, data};
  }

  Instruction ReadEmbed() {
    const auto [table, vocabulary] = ReadMatrix("table", width_);
    const List tokens = ReadList("tokens", vocabulary);
    return {program::Embed{table, tokens.items}, tokens.count, width_};
  }

  Instruction ReadTake() {
    const Value x = ReadValue("x", kAnySize, width_);
    const List rows = ReadList("rows", program_[x].rows);
    bool takes_all = rows.count == program_[x].rows;
    for (int r = 0; r < rows.count; ++r) takes_all &= rows.items[r] == r;
    return {program::Take{x, rows.items, takes_all}, rows.count, width_};
  }

  Instruction ReadLinear() {
    program::Linear own{};
    own.x = ReadValue("x");
    const int rows = program_[own.x].rows, inputs = program_[own.x].width;
    int outputs;
    std::tie(own.weight, outputs) = ReadMatrix("matrix", inputs);
    own.norm = ReadRmsNorm("norm", inputs);
    own.adapter = ReadAdapter(own.weight, inputs);
    if (!SkipNone()) own.gate = ReadGate();
    Require(own.gate ? CeilDiv(2 * width_, kPanel) == CeilDiv(outputs, kPanel) : width_ == outputs, "matrix",
            "has the wrong shape");
    own.add = SkipNone() ? program::kNone : ReadValue("add", rows, width_);
    own.bias = ReadVector("bias", width_);
    Require(!own.gate || (own.add == program::kNone && !own.bias), "a gate", "takes no residual or bias");
    return {own, rows, width_};
  }

  Instruction ReadExperts() {
    program::Experts own{};
    own.x = ReadValue("x");
    const int rows = program_[own.x].rows, inputs = program_[own.x].width;
    own.logits = ReadValue("logits", rows);
    const int experts = InRange(program_[own.logits].width, 2, kMostExperts);
    own.router = {experts, InRange(Word(), 1, experts), Word() != 0, ReadVector("bias", experts)};
    own.inner = InRange(Word(), 1, kLongestAxis);
    own.gate_up = ReadMatrix("gate_up", inputs, experts).first;
    own.down = ReadMatrix("down", own.inner, experts).first;
    Require(own.gate_up.panels == 2 * CeilDiv(own.inner, kPanel) &&
                own.down.panels == 2 * CeilDiv(width_, 2 * kPanel),
            "an expert", "has the wrong shape");
    Require((int64_t{rows} + 1) * experts * std::max(own.gate_up.panels, own.down.panels) <= 4 * kLongestAxis,
            "experts", "have too many rows");
    own.gate_up_adapter = ReadAdapter(own.gate_up, inputs);
    own.down_adapter = ReadAdapter(own.down, own.inner);
    own.gate = ReadGate();
    own.add = SkipNone() ? program::kNone : ReadValue("add", rows, width_);
    return {own, rows, width_};
  }

  Instruction ReadNorm() {
    const program::Norm own{
        ReadValue("x", kAnySize, width_),
        {ReadRmsNorm("norm", width_), InRange(Word(), 1, width_), ReadVector("bias", width_)}};
    Require(own.norm.norm.weight && width_ % own.norm.size == 0, "norm", "has the wrong shape");
    return {own, program_[own.x].rows, width_};
  }

  Instruction ReadElementwise() {
    program::Elementwise own{};
    own.function = ReadFunction(Function::kAdd, Function::kTanh);
    own.x = ReadValue("x", kAnySize, width_);
    own.y = SkipNone() ? program::kNone : ReadValue("y", program_[own.x].rows, width_);
    own.vector = ReadVector("vector", width_);
    Require((own.y != program::kNone) + (own.vector != nullptr) == IsBinary(own.function),
            "an elementwise step", "has the wrong operands");
    return {own, program_[own.x].rows, width_};
  }

  Instruction ReadPermute() {
    const program::Permute own{ReadValue("x"), Floats(Operand(), "columns", {width_})};
    return {own, program_[own.x].rows, width_};
  }

  Instruction ReadJoin() {
    program::Join own;
    int64_t rows = kAnySize, width = 0;
    for (int left = Word(); left > 0; --left) {
      own.parts.push_back(ReadValue("a part", rows));
      rows = program_[own.parts.back()].rows;
      width += program_[own.parts.back()].width;
    }
    Require(width == width_, "a join", "has the wrong shape");
    return {std::move(own), static_cast<int>(rows), width_};
  }

  Instruction ReadAttention() {
    program::Attention own{};
    own.qkv = ReadValue("qkv");
    const int rows = program_[own.qkv].rows;
    const Tensor& frequencies = Operand();
    own.heads = Word();
    std::tie(own.cache, own.plan) = ReadGroup(rows);
    own.head_dim = HeadSize(frequencies, own.heads, own.cache);
    own.rope.frequencies = frequencies.data<float>();
    Require(width_ == own.heads * own.head_dim &&
                program_[own.qkv].width == width_ + int64_t{2} * own.cache.kv_heads * own.head_dim,
            "qkv", "has the wrong shape");
    own.layer = Word();
    Require(own.layer >= 0 && own.layer < own.cache.layers, "layer", "is not in the cache");
    const RmsNorm query = ReadRmsNorm("query_norm", own.head_dim),
                  key = ReadRmsNorm("key_norm", own.head_dim);
    Require(!query.weight || !key.weight || query.epsilon == key.epsilon, "key_norm",
            "needs the epsilon of query_norm");
    own.variant = {query.weight, key.weight, (query.weight ? query : key).epsilon, Word(), 0, 0};
    own.variant.scale = Float();
    if (own.variant.scale == 0) own.variant.scale = 1 / std::sqrt(static_cast<float>(own.head_dim));
    own.variant.soft_cap = Float();
    own.rope.magnitude = Float();
    const float* long_frequencies = ReadVector("long_frequencies", own.head_dim / 2);
    own.rope.long_frequencies = long_frequencies ? long_frequencies : own.rope.frequencies;
    Require(own.variant.window >= 0, "window", "must not be negative");
    return {own, rows, width_};
  }

  Instruction ReadConvolution() {
    program::Convolution own{};
    own.x = ReadValue("x", kAnySize, width_);
    const Tensor& weight = Operand();
    const int rows = program_[own.x].rows, taps = InRange(Word(), 2, kMostTaps);
    own.layer = {Floats(weight, "weight", {int64_t{taps} * width_}), taps, width_, Word() != 0};
    own.recurrence = ReadRecurrence(own.layer, rows);
    return {own, rows, width_};
  }

  Instruction ReadDeltaRule() {
    program::DeltaRule own{};
    DeltaLayer& layer = own.layer;
    own.qkv = ReadValue("qkv");
    const int rows = program_[own.qkv].rows;
    own.beta_alpha = ReadValue("beta_alpha", rows);
    layer.value_heads = InRange(program_[own.beta_alpha].width / 2, 1, kLongestAxis / kLargestHead);
    layer.decay = Floats(Operand(), "decay", {layer.value_heads});
    layer.dt_bias = Floats(Operand(), "dt_bias", {layer.value_heads});
    layer.key_heads = InRange(Word(), 1, layer.value_heads);
    layer.key_dim = InRange(Word(), 1, kLargestHead);
    layer.value_dim = InRange(width_ / layer.value_heads, 1, kLargestHead);
    layer.is_tiled = Word() != 0;
    Require(layer.value_heads % layer.key_heads == 0 && width_ == layer.Values() &&
                program_[own.beta_alpha].width == 2 * layer.value_heads &&
                program_[own.qkv].width == 2 * layer.Keys() + width_,
            "qkv", "has the wrong shape");
    own.recurrence = ReadRecurrence(layer, rows);
    return {own, rows, width_};
  }

  Instruction ReadTop() {
    const Value x = ReadValue("x");
    Require(width_ % 2 == 0 && width_ / 2 <= std::min(program_[x].width, kMostTop), "top",
            "has the wrong shape");
    return {program::Top{x, ReadVector("tokens", program_[x].width)}, program_[x].rows, width_};
  }

  Instruction ReadLookup() {
    const Value x = ReadValue("x");
    const auto [table, table_rows] = ReadMatrix("table", width_);
    return {program::Lookup{x, table, table_rows}, program_[x].rows, width_};
  }

  // The three tensors are checked once for a run of layers that name them.
  template <typename Layer>
  Recurrence ReadRecurrence(const Layer& layer, int rows) {
    const std::array<const Tensor*, 3> named{&Operand(), &Operand(), &Operand()};
    if (named != recurrent_named_ || rows != recurrent_rows_) {
      recurrence_ = AsRecurrence(*named[0], *named[1], *named[2], rows);
      recurrent_named_ = named, recurrent_rows_ = rows;
    }
    const int state_offset = Word();
    return ForLayer(recurrence_, layer, state_offset, Word());
  }

  // A cache and the three tensors of its plan. They are checked once for a run of layers that name them.
  std::pair<Cache, Plan> ReadGroup(int rows) {
    const std::array<const Tensor*, 4> named{&Operand(), &Operand(), &Operand(), &Operand()};
    if (named != named_ || rows != group_.second.row_count) {
      group_.first = AsCache(*named[0]);
      group_.second = AsPlan(*named[1], *named[2], *named[3], group_.first, rows);
      named_ = named;
    }
    return group_;
  }

  // With its outputs, of all experts together.
  std::pair<Matrix, int> ReadMatrix(const char* name, int inputs, int experts = 1) {
    const Tensor& packed = Operand();
    const Format format = AsFormat(Word());
    const int outputs = InRange(Word(), experts, kLongestAxis);
    return {AsMatrix(packed, name, format, outputs / experts, inputs, experts), outputs};
  }

  LowRank ReadAdapter(const Matrix& base, int inputs) {
    LowRank adapter{};
    if (SkipNone()) return adapter;
    adapter.down = ReadMatrix("the adapter's down", inputs, base.experts).first;
    adapter.up = ReadMatrix("the adapter's up", adapter.PaddedRank(), base.experts).first;
    Require(adapter.up.panels == base.panels, "the adapter's up", "has the wrong shape");
    Require(!IsInteger(adapter.down.format) && !IsInteger(adapter.up.format), "an adapter",
            "must be in float formats");
    return adapter;
  }

  RmsNorm ReadRmsNorm(const char* name, int length) {
    const float* weight = ReadVector(name, length);
    return {weight, weight ? Float() : 0};
  }

  const float* ReadVector(const char* name, int length) {
    return SkipNone() ? nullptr : Floats(Operand(), name, {length});
  }

  Function ReadFunction(Function first, Function last) {
    return static_cast<Function>(InRange(Word(), static_cast<int>(first), static_cast<int>(last)));
  }

  Function ReadGate() { return ReadFunction(Function::kSilu, Function::kGelu); }

  float Float() {
    const int32_t bits = Word();
    float value;
    std::memcpy(&value, &bits, sizeof(bits));
    return value;
  }

  Value ReadValue(const char* name, int64_t rows = kAnySize, int64_t width = kAnySize) {
    const Value value = InRange(Word(), 0, Count() - 1);
    Instruction& source = program_[value];
    Require((rows == kAnySize || source.rows == rows) && (width == kAnySize || source.width == width), name,
            "has the wrong shape");
    ++source.readers;
    source.last_reader = Count();
    return value;
  }

  List ReadList(const char* name, int limit) {
    const List list = lists_[InRange(Word(), 0, static_cast<int64_t>(lists_.size()) - 1)];
    RequireBelow(list.items, list.count, name, limit);
    return list;
  }

  const Tensor& Operand() { return operands_[InRange(Word(), 1, operands_.size() - 1)]; }

  // An optional field that is absent is one word.
  bool SkipNone() {
    const bool is_none = word_ != end_ && *word_ == program::kNone;
    word_ += is_none;
    return is_none;
  }

  int Word() {
    Require(word_ != end_, "code", "is cut short");
    return *word_++;
  }

  static int InRange(int word, int64_t least, int64_t most) {
    Require(word >= least && word <= most, "code", "holds a number out of range");
    return word;
  }

  int Count() const { return static_cast<int>(program_.size()); }

  const std::vector<Tensor>& operands_;
  std::vector<List> lists_;
  const int32_t *word_, *end_;
  program::Program program_;
  int width_ = 0;  // of the instruction that is being read
  std::array<const Tensor*, 4> named_{};
  std::pair<Cache, Plan> group_{};
  std::array<const Tensor*, 3> recurrent_named_{};
  int recurrent_rows_ = 0;
  Recurrence recurrence_{};
};

}  // namespace predictor::bindings
