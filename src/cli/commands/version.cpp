#include "cli/commands/version.h"

#include "backend/devices.h"
#include "backend/vulkan/loader.h"
#include "base/error.h"
#include "base/os/topology.h"
#include "parallel/mpi_launch.h"

namespace nibble {
namespace {

std::string describe_device(DeviceKind device, ThreadPool& pool) {
  try {
    return open_backend(device, {.pool = &pool})->name();
  } catch (const Error& error) {
    return fmt::format("none: {}", error.what());
  }
}

// A line for each device, with its number in --device.
std::string describe_vulkan() {
  try {
    std::string lines;
    for (int number = 0; const VulkanDevice& device : vulkan_devices()) {
      lines += fmt::format("Vulkan: {}: {}\n", number++, device.description);
    }
    return lines;
  } catch (const Error& error) {
    return fmt::format("Vulkan: none: {}\n", error.what());
  }
}

// The module may have come in a wheel, to a machine that lacks the library.
std::string describe_mpi() {
  try {
    require_mpi();
    return "Open MPI, used under mpirun";
  } catch (const Error& error) {
    return fmt::format("none: {}", error.what());
  }
}

}  // namespace

std::string describe_version() {
  ThreadPool pool(usable_cores());
  return fmt::format("nibble {}\nCPU:  {}\nCUDA: {}\nMPI:  {}\n{}", NIBBLE_VERSION,
                     describe_device(DeviceKind::cpu, pool), describe_device(DeviceKind::cuda, pool), describe_mpi(),
                     describe_vulkan());
}

}  // namespace nibble
