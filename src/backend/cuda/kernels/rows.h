#pragma once

#include "backend/backend.h"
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

// What the blocks that share a row of logits have found so far. It starts as zeros, and is left so.
struct BestSoFar {
  unsigned long long packed = 0;  // NOLINT(google-runtime-int): the type that atomicMax takes
  uint32_t blocks_done = 0;
};

struct BestSearch {
  Rows logits;  // capped in place
  int vocab = 0;
  float cap = 0;
  BestSoFar* so_far = nullptr;
  BestToken* best = nullptr;
};

void embed_rows(Launcher& launcher, const Embedding& embedding, int rows);
void add_rows(Launcher& launcher, const Addition& addition, int rows);
void modulate_rows(Launcher& launcher, const Modulation& modulation, int rows);
void find_best(Launcher& launcher, const BestSearch& search, int rows);

}  // namespace nibble::cuda
