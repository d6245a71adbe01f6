#pragma once

#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/views.h"

// The ops that treat each row alone. backend/ops.h says what they compute.
namespace nibble::cuda {

struct Embedding {
  MatrixView table;
  const int32_t* tokens = nullptr;
  int first_token = 0;
  float scale = 1;
  Rows output;
};

struct Addition {
  Rows input;
  NormView norm;
  int width = 0;
  int run_width = 0;
  Rows output;
  bool accumulate = false;
  float scale = 1;
};

struct Modulation {
  Rows values;
  Rows factors;
  int width = 0;
  Gating gating;
};

void embed_rows(Launcher& launcher, const Embedding& embedding, int rows);
void add_rows(Launcher& launcher, const Addition& addition, int rows);
void modulate_rows(Launcher& launcher, const Modulation& modulation, int rows);

}  // namespace nibble::cuda
