#pragma once

#include "backend/cuda/kernels/attention/attention.h"
#include "backend/cuda/kernels/common.cuh"

// What every attention kernel needs besides the attention itself: the cache, and the way to the output.
namespace nibble::cuda {

enum class HeadKind : uint8_t { key, value, query };

// Where one kv head of one sequence lies in the cache, counted in elements.
struct HeadPages {
  const int32_t* table;  // indexed by position / kPageTokens
  int first_row;         // within a page

  __device__ __forceinline__ HeadPages(const Attention& attention, int sequence, int kv_head) {
    const int part = kv_head < attention.cache.part_heads ? 0 : kv_head / attention.cache.part_heads;
    table = attention.step.table(attention.cache.group + part, sequence);
    first_row = (kv_head - part * attention.cache.part_heads) * 2 * kPageTokens;
  }

  __device__ __forceinline__ int64_t slot_index(const Attention& attention, int page, HeadKind kind, int slot) const {
    const int row = first_row + (kind == HeadKind::value ? kPageTokens : 0) + slot;
    return int64_t{page} * attention.cache.page_stride + row * head_stride(attention.math.head_dim);
  }
};

// Still divided by the cache's scale.
__device__ __forceinline__ float read_cache(const CacheView& cache, int64_t index) {
  if (cache.type == CacheType::fp8) return from_e4m3(as<uint8_t>(cache.data + index));
  if (cache.type == CacheType::bf16) return low_bf16(as<uint16_t>(cache.data + 2 * index));
  return as<float>(cache.data + 4 * index);
}

// Where the second run of pairs starts, if a dimension is in it.
__device__ __forceinline__ int rope_run(const Rotary& rotary, int at) {
  return at < 2 * rotary.partner_offset ? 0 : 2 * rotary.partner_offset;
}

// What RoPE multiplies a dimension's own value and its partner's by.
__device__ __forceinline__ float2 rope_turn(const Rotary& rotary, const float* frequencies, int at, int position,
                                            const int32_t* shifts = nullptr) {
  constexpr double kTurnsPerRadian = 0.15915494309189535;
  const int run = rope_run(rotary, at);
  const bool second = rotary.adjacent ? at % 2 != 0 : at - run >= rotary.partner_offset;
  const int pair = rotary.adjacent ? at / 2 : at - run / 2 - (second ? rotary.partner_offset : 0);
  if (pair >= rotary.pairs) return {1, 0};
  // Whole turns come off in double precision, which is far quicker than sincosf's way with a large angle.
  const double turns = rope_angle(rotary, frequencies, pair, position, shifts) * kTurnsPerRadian;
  float sine = 0;
  float cosine = 0;
  sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
  return {cosine * rotary.amplitude, (second ? sine : -sine) * rotary.amplitude};
}

__device__ __forceinline__ int rope_partner(const Rotary& rotary, int at) {
  const int offset = rotary.partner_offset;
  return rotary.adjacent ? at ^ 1 : at + (at - rope_run(rotary, at) < offset ? offset : -offset);
}

__device__ __forceinline__ int last_visible(const Attention& attention, const SequenceView& view, int position) {
  const int ahead = attention.math.sees_whole_images ? attention.step.ahead(view.row_of(position)) : 0;
  return attention.math.mask.last_visible(position + ahead, view.end());
}

// Scores are kept in powers of two. The running maximum starts finite, so that a masked score weighs exactly nothing.
inline constexpr float kLowestScore = -1e30F;

__device__ __forceinline__ float score_factor(const Attention& attention) {
  return attention.math.score_scale * attention.cache.key_scale * kLog2E;
}

__device__ __forceinline__ float score_cap(const Attention& attention) { return attention.math.score_cap * kLog2E; }

// What turns a head's weighted sum of cached values into its output. `total` is the sum of 2^(score - most).
__device__ __forceinline__ float output_factor(const Attention& attention, int head, float most, float total) {
  if (attention.sinks != nullptr) total += exp2f(attention.sinks[head] * kLog2E - most);
  return attention.cache.value_scale / total;
}

__device__ __forceinline__ float output_gate(const Attention& attention, int row, int head, int dim) {
  if (attention.math.gate == OutputGate::none) return 1;
  return gate_factor(attention.math, load(attention.projected, row, gate_column(attention.math, head, dim)));
}

__device__ __forceinline__ void write_output(const Attention& attention, int row, int head, int dim, float value) {
  store(attention.output, row, head * attention.math.head_dim + dim, value * output_gate(attention, row, head, dim));
}

}  // namespace nibble::cuda
