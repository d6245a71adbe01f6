#include "parallel/mpi_launch.h"

#include <cstdlib>

#include "base/os/shared_module.h"

namespace nibble {
namespace {

int number_in(const char* variable, int fallback) {
  const char* text = std::getenv(variable);
  return text == nullptr ? fallback : static_cast<int>(std::strtol(text, nullptr, 10));
}

void* find_entry() {
  return find_module_entry("libnibble_mpi.so", "nibble_open_mpi_communicator",
                           "Install Open MPI (libopenmpi-dev) and build again");
}

}  // namespace

void require_mpi() { find_entry(); }

std::optional<MpiLaunch> find_mpi_launch() {
  const MpiLaunch launch{number_in("OMPI_COMM_WORLD_RANK", 0), number_in("OMPI_COMM_WORLD_SIZE", 1),
                         number_in("OMPI_COMM_WORLD_LOCAL_RANK", 0), number_in("OMPI_COMM_WORLD_LOCAL_SIZE", 1)};
  if (launch.size < 2) return std::nullopt;
  return launch;
}

std::unique_ptr<Communicator> open_mpi_communicator() {
  return std::unique_ptr<Communicator>(reinterpret_cast<Communicator* (*)()>(find_entry())());
}

}  // namespace nibble
