#pragma once

#include "backend/cuda/kernels/moe/routing.h"

namespace nibble::cuda {

// A step's tokens through a layer's experts.
struct Mixture {
  ExpertChoice choice;
  MatrixView up;  // these two give only sizes and layouts
  MatrixView down;
  ProductInput input;
  Gating gating;
  Rows hidden;  // scratch: a row for each choice
  ProductOutput output;
  Rows shared;  // or none
};

// In two resident products, for gated experts of one size and layout with no column order or transforms. False if the
// chosen ones would not fit in shared memory, or the router does not suit.
bool mix_resident_experts(Launcher& launcher, const Mixture& mixture);

}  // namespace nibble::cuda
