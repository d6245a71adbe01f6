#include "backend/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/loader.h"
#include "backend/vulkan/loader.h"

namespace nibble {

std::unique_ptr<DeviceCosts> device_costs(DeviceKind device, Precision precision) {
  if (device == DeviceKind::vulkan) return vulkan_costs(precision);
  return device == DeviceKind::cpu ? cpu_costs(precision) : cuda_costs(precision);
}

std::unique_ptr<Backend> open_backend(DeviceKind device, const BackendOptions& options) {
  if (device == DeviceKind::vulkan) return open_vulkan_backend(options);
  return device == DeviceKind::cpu ? open_cpu_backend(options) : open_cuda_backend(options);
}

}  // namespace nibble
