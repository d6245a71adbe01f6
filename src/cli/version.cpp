#include "cli/version.h"

#include "backend/devices.h"
#include "base/error.h"
#include "base/shared_module.h"

namespace nibble {
namespace {

std::string describe_device(DeviceKind device) {
  try {
    ThreadPool pool(1);
    return open_backend(device, {.pool = &pool})->name();
  } catch (const Error& error) {
    return fmt::format("none: {}", error.what());
  }
}

}  // namespace

std::string describe_version() {
  return fmt::format(
      "nibble {}\nCPU:  {}\nCUDA: {}\nMPI:  {}\n", NIBBLE_VERSION, describe_device(DeviceKind::cpu),
      describe_device(DeviceKind::cuda),
      find_module("libnibble_mpi.so").empty() ? "none: built without Open MPI" : "Open MPI, opened under mpirun");
}

}  // namespace nibble
