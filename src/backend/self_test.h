#pragma once

#include <string>

#include "backend/devices.h"
#include "base/function_ref.h"

// Runs small random programs on a device and on the CPU's plain path, to find a driver that gives wrong answers.
namespace nibble {

struct SelfTestResult {
  std::string name;
  Precision precision = Precision::fast;
  double error = 0;     // of the worst row, as a share of its length
  std::string failure;  // an Error that ended it

  double limit() const { return precision == Precision::fast ? 0.03 : 1e-4; }
  bool passed() const { return failure.empty() && error <= limit(); }
};

// Every kernel, at both precisions.
void run_self_test(DeviceKind device, int gpu, FunctionRef<void(const SelfTestResult&)> report);

// The few kernels that every model uses. Throws an Error if one is wrong.
void run_short_self_test(DeviceKind device, int gpu, Precision precision);

}  // namespace nibble
