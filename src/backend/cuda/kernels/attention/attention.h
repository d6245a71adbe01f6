#pragma once

#include <cstdint>

#include "backend/cuda/kernels/gemm/products.h"
#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/step_view.h"
#include "backend/cuda/kernels/views.h"

namespace nibble::cuda {

enum class CacheType : uint8_t { bf16, float32, fp8 };

struct CacheView {
  std::byte* data = nullptr;
  CacheType type = CacheType::bf16;
  int group = 0;
  int part_heads = 0;   // each further run of so many heads follows the next group
  int page_stride = 0;  // in elements
  // These are 1 unless the type is fp8.
  float key_scale = 1;
  float value_scale = 1;
  bool latent = false;  // a key's leading elements are its value
};

struct Attention {
  AttentionMath math;
  StepView step;
  CacheView cache;
  Rows projected;
  NormView q_norm;
  NormView k_norm;
  NormView v_norm;
  const float* frequencies = nullptr;
  const float* sinks = nullptr;
  Rows queries;  // scratch: head_stride() for each q head
  Rows output;
};

// Normalizes and rotates, and writes the queries and the cache, for the prompts' rows or for all.
void prepare_heads(Launcher& launcher, const Attention& attention, bool decoding_too);

// In float32, for every row, once it is prepared.
void attend_plain(Launcher& launcher, const Attention& attention);

// For the prompts' rows, once they are prepared.
void attend_prefill(Launcher& launcher, const Attention& attention);
// The same on Hopper. False if it does not suit the GPU or the heads.
bool attend_prefill_wgmma(Launcher& launcher, const Attention& attention, uint32_t* counter);

// For decoding sequences that have drafts, once they are prepared.
void attend_verify(Launcher& launcher, const Attention& attention, const PartialSums& partial_sums);

// For those of one row, which it prepares itself.
void attend_decode(Launcher& launcher, const Attention& attention, const PartialSums& partial_sums);

}  // namespace nibble::cuda
