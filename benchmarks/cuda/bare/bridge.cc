// The C interface that ../stand_in.py calls. A function that can fail returns null, or what went wrong.
#include "bindings/paddle.h"

#define API extern "C" __attribute__((visibility("default")))

namespace {

// Gives a View like this one memory, or returns null.
using Allocate = const paddle::View* (*)(const paddle::View*);
Allocate allocate;

}  // namespace

std::map<std::string, paddle::Kernel>& paddle::Kernels() {
  static std::map<std::string, Kernel> kernels;
  return kernels;
}

paddle::Tensor paddle::experimental::empty(const std::vector<int64_t>& shape, DataType type,
                                           phi::Place place) {
  View wanted{nullptr, type, place, static_cast<int64_t>(shape.size()), {}};
  std::copy(shape.begin(), shape.end(), wanted.sizes);
  if (const View* view = allocate(&wanted)) return {view};
  PD_THROW("out of memory");
}

API const char* bare_run(const char* name, const int64_t* words, Allocate own) {
  static std::string message;
  try {
    allocate = own;
    paddle::Kernels().at(name)(words);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

#ifdef BARE_GPU
static const char* Describe(cudaError_t error) {
  cudaGetLastError();  // or the next call would be blamed for it too
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

API const char* bare_allocate(void** data, size_t bytes) { return Describe(cudaMalloc(data, bytes)); }
API const char* bare_free(void* data) { return Describe(cudaFree(data)); }
API const char* bare_wait() { return Describe(cudaStreamSynchronize(nullptr)); }
API const char* bare_copy(void* to, const void* from, size_t bytes, int is_upload) {
  const cudaError_t error =
      cudaMemcpyAsync(to, from, bytes, is_upload ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, nullptr);
  return error == cudaSuccess ? bare_wait() : Describe(error);
}
#endif
