#pragma once

#include "backend/cuda/kernels/attention/attention.h"

// Latent attention in the absorbed form, as models/blocks.h describes it.
namespace nibble::cuda {

struct LatentAttention {
  LatentMath math;
  // Of one kv head. Its queries are the absorbed ones, and its output takes their place.
  Attention core;
  Rows queries;
  Rows latents;
  const MatrixView* key_ups = nullptr;  // for each head
  const MatrixView* value_ups = nullptr;
  Rows output;
};

// Writes the core's queries, and the cache.
void absorb_queries(Launcher& launcher, const LatentAttention& latent);

// For every row, in place of attend_plain() and expand_outputs().
void attend_latent(Launcher& launcher, const LatentAttention& latent, const PartialSums& partial_sums);

void expand_outputs(Launcher& launcher, const LatentAttention& latent);

}  // namespace nibble::cuda
