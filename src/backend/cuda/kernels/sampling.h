#pragma once

#include "backend/backend.h"
#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/views.h"

// Choosing a token from each row of logits.
namespace nibble::cuda {

// What the blocks that share a row of logits have found so far. It starts as zeros, and is left so.
struct BestSoFar {
  unsigned long long packed = 0;  // NOLINT(google-runtime-int): the type that atomicMax takes
  uint32_t blocks_done = 0;
};

struct TokenSearch {
  Rows logits;
  int vocab = 0;
  float cap = 0;
  BestSoFar* so_far = nullptr;
  BestToken* best = nullptr;
  const TokenDraw* draws = nullptr;
};

// Caps the logits in place, and fills `best`.
void find_best(Launcher& launcher, const TokenSearch& search, int rows);
// After find_best(), replaces the token of each row that has a draw.
void draw_tokens(Launcher& launcher, const TokenSearch& search, int rows);

}  // namespace nibble::cuda
