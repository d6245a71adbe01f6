#pragma once

#include <memory>

#include "backend/devices.h"

// The program's side of the CUDA module. It builds and runs without CUDA.
namespace nibble {

// Opens the module that lies beside the program. Throws an Error if the module, the driver or a usable GPU is missing.
std::unique_ptr<Backend> open_cuda_backend(const BackendOptions& options);

// 0 when anything is missing.
int cuda_device_count();

std::unique_ptr<DeviceCosts> cuda_costs(Precision precision);

}  // namespace nibble
