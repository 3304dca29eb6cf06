// A C interface to the CUDA launchers, for ctypes. Each function returns null, or what went wrong.
#include "cuda/kernels.h"

using namespace predictor;
using namespace predictor::cuda;

namespace {

Device roomy, tight(true);
Device* device = &roomy;

template <typename Work>
const char* Try(const Work& work) {
  static std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

#define PROBE extern "C" __attribute__((visibility("default"))) const char*

PROBE probe_use_tight_scratch(int is_tight) {
  return Try([&] {
    device->Synchronise();
    device = is_tight ? &tight : &roomy;
  });
}

PROBE probe_allocate(void** data, size_t bytes) {
  return Try([&] { Check(cudaMalloc(data, bytes), "an allocation"); });
}

PROBE probe_free(void* data) {
  return Try([&] { Check(cudaFree(data), "freeing memory"); });
}

PROBE probe_upload(void* to, const void* host, size_t bytes) {
  return Try([&] {
    Check(cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, device->stream()), "a copy to the GPU");
    device->Synchronise();
  });
}

PROBE probe_fetch(void* host, const void* from, size_t bytes) {
  return Try([&] { device->Fetch(host, from, bytes); });
}

PROBE probe_copy(void* to, const void* from, size_t bytes) {
  return Try([&] { device->Copy(to, from, bytes); });
}

PROBE probe_wait() {
  return Try([] { device->Synchronise(); });
}

PROBE probe_pack(const void* source, int is_gguf, int rows, int inputs, const Matrix* weight) {
  return Try([&] {
    Pack({source, is_gguf ? weight->format : Format::kFloat32, rows, inputs, *weight, 0}, *device);
  });
}

PROBE probe_embed(const int32_t* tokens, int rows, int inputs, const Matrix* weight, float* out) {
  return Try([&] { Embed({tokens, rows, inputs, *weight, out}, *device); });
}

PROBE probe_take_rows(const float* x, const int32_t* indices, int rows, int width, float* out) {
  return Try([&] { TakeRows({x, indices, rows, width, out}, *device); });
}

PROBE probe_read_memory(const uint32_t* words, size_t count, uint32_t* out) {
  return Try([&] { *out = ReadMemory(words, count, *device); });
}

PROBE probe_linear(const float* x, int rows, int inputs, const float* norm, float epsilon,
                   const Matrix* weight, const float* residual, int gated, float* out, int outputs,
                   const Matrix* down, const Matrix* up, const float* bias) {
  return Try([&] {
    const LowRank adapter = down ? LowRank{*down, *up} : LowRank{};
    Linear({x, rows, inputs, norm, epsilon, *weight, residual, gated != 0, out, outputs, adapter, bias},
           *device);
  });
}

PROBE probe_attention(const float* qkv, const float* frequencies, const Row* rows, int row_count,
                      const int32_t* tables, int sequences, int table_width, const int32_t* extras,
                      int extra_count, const Cache* cache, int layer, int heads, int head_dim, float* out,
                      const float* query_norm, const float* key_norm, float epsilon, int window) {
  return Try([&] {
    const auto staged =
        StagePlan({rows, row_count, tables, table_width, extras}, sequences, extra_count, *device);
    Attention({qkv,
               frequencies,
               staged,
               *cache,
               layer,
               heads,
               head_dim,
               out,
               {query_norm, key_norm, epsilon, window}},
              *device);
  });
}

PROBE probe_move_slots(const Cache* cache, const Move* moves, int count) {
  return Try([&] { MoveSlots({*cache, moves, count}, *device); });
}

PROBE probe_sample(const float* logits, int rows, int vocabulary, const RowSettings* settings,
                   const int32_t* tokens, const double* biases, int token_count, int bias_count,
                   int top_count, int asked_width, Entry* out) {
  return Try([&] {
    Sample({logits, rows, vocabulary, settings, tokens, biases, token_count, bias_count, top_count,
            asked_width, out},
           *device);
  });
}
