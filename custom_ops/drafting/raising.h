// A C++ exception that left this library would end the process, so each becomes Python's. ctypes.PyDLL holds
// the GIL during a call, and raises whatever the call has set.
#pragma once

#include <new>
#include <stdexcept>

// From Python's stable ABI. Declared here, so that the build needs no Python headers.
#pragma GCC visibility push(default)
extern "C" {
extern void* PyExc_ValueError;
void PyErr_SetString(void* type, const char* message);
void* PyErr_NoMemory();
}
#pragma GCC visibility pop

namespace predictor::drafting {

inline void Require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

template <typename Call>
auto Raising(const Call& call) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return decltype(call())();
}

}  // namespace predictor::drafting
