// Paddle turns only its own exception types into Python's, and any other ends the process. So every op is
// registered through GUARDED_KERNEL.
#pragma once

#include <exception>
#include <new>

#include "bindings/paddle.h"

namespace predictor::bindings {

template <auto kOp>
struct Guarded;

template <typename Result, typename... Arguments, Result (*kOp)(Arguments...)>
struct Guarded<kOp> {
  static Result Run(Arguments... arguments) {
    try {
      return kOp(arguments...);
    } catch (const common::PD_Exception&) {
      throw;
    } catch (const common::enforce::EnforceNotMet&) {
      throw;
    } catch (const std::bad_alloc&) {
      PD_THROW("the host is out of memory");  // predictor/ops/native.py looks for these words
    } catch (const std::exception& error) {
      PD_THROW(error.what());
    }
  }
};

}  // namespace predictor::bindings

#define GUARDED_KERNEL(op) PD_KERNEL(predictor::bindings::Guarded<&predictor::bindings::op>::Run)
