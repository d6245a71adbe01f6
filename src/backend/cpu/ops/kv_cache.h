#pragma once

#include <array>

#include "backend/cpu/context.h"

namespace nibble::cpu {

// A KvCache in the pool.
struct CpuCache {
  CpuCache(const Context& context, CacheRef cache);

  static int64_t page_bytes(const KvCache& cache, Precision precision);

  HeadPages head(const Step& step, const StepSequence& sequence, int kv_head) const;
  // The key and the value have padded_dim elements. A latent cache takes no value.
  void write(const HeadPages& head, int position, const float* key, const float* value) const;

  const Kernels& kernels;
  const KvCache& spec;
  CacheType type;
  int padded_dim;
  int64_t head_bytes;  // within a page
  int64_t page_stride;
  std::byte* data;
};

// Room for a key or a value.
using HeadValues = std::array<float, std::max(kMaxHeadDim, kMaxLatentRank + kMaxLatentRopeDim)>;

}  // namespace nibble::cpu
