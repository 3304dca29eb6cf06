// The checks of the sampling op, on any device.
#pragma once

#include <algorithm>
#include <cmath>

#include "bindings/checks.h"
#include "common/sampling.h"

namespace predictor::bindings {

inline bool Within(double value, double low, double high) { return value >= low && value <= high; }

inline void CheckSettings(const RowSettings& row, int pool_size, int bias_count, int mask_count,
                          int asked_width) {
  Require(row.temperature >= 0 && row.late_temperature >= 0 && row.top_k >= 0 &&
              (row.top_k == 0 || row.top_k >= 1) && Within(row.top_p, 0, 1) && Within(row.min_p, 0, 1) &&
              row.repetition_penalty > 0 &&
              std::isfinite(row.repetition_penalty + row.presence_penalty + row.frequency_penalty) &&
              Within(row.key_low, 0, UINT32_MAX) && Within(row.key_high, 0, UINT32_MAX),
          "settings", "holds a value out of range");
  for (const TokenSpan& span : {row.prompt, row.output, row.path, row.banned, row.asked, row.biased}) {
    Require(span.start >= 0 && Within(span.count, 0, pool_size - span.start), "settings",
            "reaches past the tokens");
  }
  Require(Within(row.first_bias, 0, bias_count - row.biased.count), "settings", "reaches past the biases");
  Require(Within(row.late_biases, 0, row.biased.count), "settings", "has too many late biases");
  Require(row.mask == 0 || Within(row.mask, 1, mask_count), "settings", "reaches past the masks");
  Require(row.asked.count + (row.wants_entropy != 0) <= asked_width, "settings",
          "asks for more tokens than asked_width");
}

template <typename Job>
Job AsSampleJob(const Tensor& logits, const Tensor& settings, const Tensor& tokens, const Tensor& biases,
                const Tensor& masks, int top_count, int asked_width) {
  Job job{};
  job.logits = Floats(logits, "logits", {kAnySize, kAnySize});
  job.rows = Size(logits, 0);
  job.vocabulary = Size(logits, 1);
  job.settings = Data<RowSettings>(settings, "settings", DataType::FLOAT64,
                                   {job.rows, sizeof(RowSettings) / sizeof(double)}, phi::CPUPlace());
  job.tokens = Indices(tokens, "tokens", {kAnySize}, job.vocabulary);
  job.biases = Data<double>(biases, "biases", DataType::FLOAT64, {kAnySize}, phi::CPUPlace());
  Require(std::all_of(job.biases, job.biases + Size(biases, 0),
                      [](double bias) { return Within(bias, -1e30, 1e30); }),
          "biases", "holds a value out of range");
  job.masks =
      Data<uint32_t>(masks, "masks", DataType::INT32, {kAnySize, MaskWords(job.vocabulary)}, phi::CPUPlace());
  Require(Within(top_count, 1, job.vocabulary), "top_count", "is out of range");
  Require(Within(asked_width, 0, Size(tokens, 0)), "asked_width", "is out of range");
  job.top_count = top_count;
  job.asked_width = asked_width;
  for (int row = 0; row < job.rows; ++row) {
    CheckSettings(job.settings[row], Size(tokens, 0), Size(biases, 0), Size(masks, 0), asked_width);
  }
  return job;
}

}  // namespace predictor::bindings
