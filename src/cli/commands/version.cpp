#include "cli/commands/version.h"

#include "backend/devices.h"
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
  return fmt::format("nibble {}\nCPU:  {}\nCUDA: {}\nMPI:  {}\n", NIBBLE_VERSION,
                     describe_device(DeviceKind::cpu, pool), describe_device(DeviceKind::cuda, pool), describe_mpi());
}

}  // namespace nibble
