#pragma once

#include <memory>
#include <optional>

#include "parallel/communicator.h"

namespace nibble {

// This process's place among those that mpirun started.
struct MpiLaunch {
  int rank = 0;
  int size = 0;
  int local_rank = 0;  // on this machine
  int local_size = 0;
};

// From the variables that Open MPI sets. Nothing for a single process.
std::optional<MpiLaunch> find_mpi_launch();

// Opens the MPI module that lies beside the program. If a rank dies, mpirun ends the others.
std::unique_ptr<Communicator> open_mpi_communicator();

// Throws an Error that says why, unless Open MPI can be opened. It does not start it.
void require_mpi();

}  // namespace nibble
