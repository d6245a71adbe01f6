#pragma once

#include <memory>

#include "backend/devices.h"

namespace nibble {

// Uses the widest instruction set that the processor has, unless NIBBLE_CPU_ISA names a lower one.
std::unique_ptr<Backend> open_cpu_backend(const BackendOptions& options);

std::unique_ptr<DeviceCosts> cpu_costs(Precision precision);

}  // namespace nibble
