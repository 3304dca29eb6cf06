// Turns tensors into the kernels' raw views. Every shape and index that a kernel trusts is checked here.
#pragma once

#include <initializer_list>

#include "bindings/paddle.h"
#include "common/program.h"
#include "common/weight_layout.h"

namespace predictor::bindings {

using paddle::DataType;
using paddle::Tensor;

constexpr int64_t kAnySize = -1;
// Keeps every product of an axis and a small factor within an int.
constexpr int64_t kLongestAxis = 1 << 28;

// Where this library keeps weights, the cache and activations. Indices and settings stay on the host.
phi::Place DevicePlace();

// How this library pads a packed matrix.
struct Padding {
  int outputs, inputs, group_bytes;
};
Padding PaddingOf(Format format);

inline void Require(bool holds, const char* name, const char* problem) {
  if (!holds) PD_THROW(name, " ", problem);
}

inline int Size(const Tensor& tensor, int axis) { return static_cast<int>(tensor.dims()[axis]); }

// Paddle passes None as a tensor with nothing behind it, whose dtype() would end the process.
inline DataType TypeOf(const Tensor& tensor, const char* name) {
  Require(tensor.defined(), name, "is missing");
  return tensor.dtype();
}

// The tensor's memory, once it is known to be contiguous, aligned for T, in this place, and of this type and
// shape.
template <typename T>
T* Data(const Tensor& tensor, const char* name, DataType type, std::initializer_list<int64_t> shape,
        const phi::Place& place = DevicePlace()) {
  Require(TypeOf(tensor, name) == type, name, "has the wrong dtype");
  Require(tensor.is_dense_tensor() && tensor.place().GetType() == place.GetType() &&
              (tensor.is_cpu() || tensor.place() == place),
          name,
          place.GetType() == phi::AllocationType::CPU ? "must be a CPU tensor" : "must be on the first GPU");
  const auto& dims = tensor.dims();
  Require(dims.size() == static_cast<int>(shape.size()), name, "has the wrong number of axes");
  int axis = 0;
  for (int64_t size : shape) {
    Require((size == kAnySize || dims[axis] == size) && dims[axis] <= kLongestAxis, name,
            "has the wrong shape");
    ++axis;
  }
  Require(tensor.numel() > 0, name, "is empty");
  Require(tensor.is_contiguous(), name, "must be contiguous");
  void* data = const_cast<void*>(tensor.data());
  Require(reinterpret_cast<uintptr_t>(data) % alignof(T) == 0, name, "must be aligned");
  return static_cast<T*>(data);
}

inline const float* Floats(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape) {
  return Data<float>(tensor, name, DataType::FLOAT32, shape);
}

inline void RequireBelow(const int32_t* indices, int64_t count, const char* name, int64_t limit) {
  for (int64_t i = 0; i < count; ++i)
    Require(indices[i] >= 0 && indices[i] < limit, name, "holds an index out of range");
}

// A list of indices, each in [0, limit).
inline const int32_t* Indices(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape,
                              int64_t limit) {
  const int32_t* indices = Data<int32_t>(tensor, name, DataType::INT32, shape, phi::CPUPlace());
  RequireBelow(indices, tensor.numel(), name, limit);
  return indices;
}

inline Format FloatFormat(const Tensor& tensor, const char* name) {
  if (tensor.dtype() == DataType::BFLOAT16) return Format::kBfloat16;
  if (tensor.dtype() == DataType::FLOAT16) return Format::kFloat16;
  Require(tensor.dtype() == DataType::FLOAT32, name, "must be float32, bfloat16 or float16");
  return Format::kFloat32;
}

inline Format AsFormat(int number) {
  Require(number >= 0 && number <= static_cast<int>(kLastFormat), "format", "is out of range");
  return static_cast<Format>(number);
}

// A packed matrix is [panels, groups, one group]. Each of several experts is padded as on a GPU.
inline Matrix AsMatrix(const Tensor& tensor, const char* name, Format format, int64_t outputs, int64_t inputs,
                       int experts = 1) {
  Require(inputs > 0 && (outputs > 0 || outputs == kAnySize), name, "needs sizes above 0");
  Require(inputs <= kLongestAxis && outputs <= kLongestAxis, name, "has the wrong shape");
  uint8_t* data = Data<uint8_t>(tensor, name, TypeOf(tensor, name), {kAnySize, kAnySize, kAnySize});
  const bool is_bytes = tensor.dtype() == DataType::UINT8;
  const bool is_compact = is_bytes && format == Format::kBfloat16 && tensor.is_cpu();
  const Matrix matrix{data, format, Size(tensor, 0) / experts, Size(tensor, 1), is_compact, experts};
  const Padding padding = PaddingOf(format);
  Require(is_compact          ? Size(tensor, 2) == kCompactBytes + kSpillBytes
          : IsInteger(format) ? is_bytes && Size(tensor, 2) == padding.group_bytes
                              : FloatFormat(tensor, name) == format && Size(tensor, 2) == kPanel * kGroup,
          name, "is not a packed matrix");
  if (outputs == kAnySize) outputs = int64_t{matrix.panels} * kPanel;
  Require(
      Size(tensor, 0) == experts * RoundUp(outputs, experts > 1 ? 2 * kPanel : padding.outputs) / kPanel &&
          matrix.groups == RoundUp(inputs, padding.inputs) / kGroup,
      name, "has the wrong shape");
  Require(Span(format) == 1 || inputs % (Span(format) * kGroup) == 0, name, "needs whole blocks of inputs");
  return matrix;
}

inline Tensor Empty(std::vector<int64_t> shape, DataType type = DataType::FLOAT32) {
  return paddle::experimental::empty(shape, type, DevicePlace());
}

}  // namespace predictor::bindings
