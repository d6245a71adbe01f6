#pragma once

#include <cstdint>

#include "plan/program/program.h"

namespace nibble {

// The most that a program's ops ask for one row, from which a backend sizes its scratch memory.
struct WorkShape {
  int vocab = 0;        // this rank's part
  int whole_vocab = 0;  // of all the ranks
  int hidden = 0;
  int pooled_width = 0;
  int64_t product_cols = 0;  // Encoding::cols of any matrix
  int64_t product_rows = 0;  // of a ProjectOp or a GatedOp, with siblings counted together
  bool transforms = false;   // some matrix has Transforms
  int q_heads = 0;
  int q_width = 0;
  int head_dim = 0;
  LatentMath latent;        // of no heads, if there is no such op
  RecurrentMath recurrent;  // likewise
  // These are 0 in a dense model.
  int experts = 0;
  int top_k = 0;
  int64_t expert_width = 0;  // Encoding::cols of a down projection
};

WorkShape work_shape(const Program& program);

}  // namespace nibble
