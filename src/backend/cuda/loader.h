#pragma once

#include <memory>
#include <string>

#include "backend/devices.h"

// The program's side of the CUDA module. It builds and runs without CUDA.
namespace nibble {

// Opens the module that lies beside the program. Throws an Error if the module, the driver or a usable GPU is missing.
std::unique_ptr<Backend> open_cuda_backend(const BackendOptions& options);

// 0 when anything is missing.
int cuda_device_count();

// Empty unless this machine has NVIDIA's driver, and its first GPU cannot be opened.
std::string why_gpu_is_unusable();

// Loading a kernel on its first use waits for those that are running, which deadlocks if one is NCCL's and waits in
// turn for the thread that loads. Call this before anything else here, and before any thread starts.
void load_cuda_kernels_eagerly();

std::unique_ptr<DeviceCosts> cuda_costs(Precision precision);

}  // namespace nibble
