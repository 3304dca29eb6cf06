// Stands in for custom_ops/bindings/paddle.h, so that the real bindings build without Paddle.
// A tensor is a view of memory that ../stand_in.py owns, and an op is a function in a table.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#ifdef BARE_GPU
#include <cuda_runtime.h>
#endif

namespace common {
struct PD_Exception : std::runtime_error {
  template <typename... Texts>
  explicit PD_Exception(const Texts&... texts) : std::runtime_error((std::string() + ... + texts)) {}
};
namespace enforce {
struct EnforceNotMet {};
}  // namespace enforce
}  // namespace common

namespace phi {
enum class AllocationType { CPU, GPU };
struct Place {
  AllocationType type;

  AllocationType GetType() const { return type; }
  bool operator==(const Place& other) const { return type == other.type; }
};
inline Place CPUPlace() { return {AllocationType::CPU}; }
inline Place GPUPlace(int) { return {AllocationType::GPU}; }
}  // namespace phi

namespace paddle {

enum class DataType { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT32, UINT8 };

struct View {
  void* data;
  DataType type;
  phi::Place place;
  int64_t rank, sizes[6];

  int size() const { return static_cast<int>(rank); }
  int64_t operator[](int axis) const { return sizes[axis]; }
};

struct Tensor {
  const View* view;

  bool defined() const { return view; }
  bool is_dense_tensor() const { return true; }
  bool is_contiguous() const { return true; }
  bool is_cpu() const { return place() == phi::CPUPlace(); }
  DataType dtype() const { return view->type; }
  phi::Place place() const { return view->place; }
  const View& dims() const { return *view; }
  template <typename T = void>
  T* data() const {
    return static_cast<T*>(view->data);
  }
  int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < view->rank; ++axis) count *= view->sizes[axis];
    return count;
  }
#ifdef BARE_GPU
  cudaStream_t stream() const { return nullptr; }
#endif
};

template <typename T>
using optional = std::optional<T>;
inline const char* Optional(const char* name) { return name; }
inline const char* Vec(const char* name) { return name; }

namespace experimental {
Tensor empty(const std::vector<int64_t>& shape, DataType type, phi::Place place);
}

// Arguments come as 64-bit words: an integer, a double's bits, a View's address, or a length and its items.
template <typename T>
T Read(const int64_t*& words) {
  const int64_t word = *words++;
  if constexpr (std::is_same_v<T, float>) {
    double value;
    std::memcpy(&value, &word, sizeof(value));
    return static_cast<float>(value);
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(word);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return {reinterpret_cast<const View*>(word)};
  } else if constexpr (std::is_same_v<T, optional<Tensor>>) {
    return word ? T(Tensor{reinterpret_cast<const View*>(word)}) : std::nullopt;
  } else {
    T items;
    for (int64_t i = 0; i < word; ++i) items.push_back(Read<typename T::value_type>(words));
    return items;
  }
}

// An op's results are the tensors that it made with `empty`.
using Kernel = void (*)(const int64_t* words);

template <typename Result, typename... Arguments>
void Call(Result (*op)(Arguments...), const int64_t* words) {
  std::tuple<std::decay_t<Arguments>...> arguments{Read<std::decay_t<Arguments>>(words)...};
  std::apply(op, arguments);
}

std::map<std::string, Kernel>& Kernels();

struct OpBuilder {
  const char* name;

  OpBuilder Inputs(std::vector<const char*>) const { return *this; }
  OpBuilder Outputs(std::vector<const char*>) const { return *this; }
  OpBuilder Attrs(std::vector<const char*>) const { return *this; }
  OpBuilder SetInplaceMap(std::map<std::string, std::string>) const { return *this; }
  bool SetKernelFn(Kernel kernel) const { return Kernels().emplace(name, kernel).second; }
};

}  // namespace paddle

#define PD_THROW(...) throw common::PD_Exception(__VA_ARGS__)
#define PD_KERNEL(op) [](const int64_t* words) { paddle::Call(op, words); }
#define PD_BUILD_OP(name) \
  [[maybe_unused]] static const bool name = paddle::OpBuilder { #name }
