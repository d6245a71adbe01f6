#pragma once

#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/step_view.h"
#include "backend/cuda/kernels/views.h"
#include "plan/program/program.h"

namespace nibble::cuda {

// A RecurrentOp.
struct Recurrent {
  RecurrentMath math;
  StateLayout layout{math};
  StepView step;
  Rows projected;
  Rows gates;
  const float* filters = nullptr;
  const float* filter_bias = nullptr;
  const float* log_rates = nullptr;
  const float* step_bias = nullptr;
  const float* skips = nullptr;
  NormView norm;
  std::byte* pool = nullptr;
  PoolShape pool_shape;
  int slot_blocks = static_cast<int>(pool_shape.slot_bytes / 4 / layout.block_floats());
  int first_table = 0;  // of the StateTables
  int first_block = 0;
  Rows output;
};

// Token by token in float32, for the decoding sequences or for all.
void recur_by_token(Launcher& launcher, const Recurrent& recurrent, bool prompts_too);

// For the prompts, on the tensor cores. `chunks` is scratch, as ChunkLayout sizes it.
void recur_by_chunk(Launcher& launcher, const Recurrent& recurrent, std::byte* chunks);

// For the sequences of several rows, after either of those: until then, several blocks need the old history.
void save_histories(Launcher& launcher, const Recurrent& recurrent);

}  // namespace nibble::cuda
