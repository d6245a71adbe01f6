#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/common.cuh"

// What every attention kernel does before and after the attention itself.
namespace nibble::cuda {

enum class HeadKind : uint8_t { key, value, query };

// Indexed by position / kPageTokens.
__device__ __forceinline__ const int32_t* page_table(const Attention& attention, int sequence) {
  const StepView& step = attention.step;
  return step.pages + step.table_starts[attention.cache.group * (step.decoding + step.prompts) + sequence];
}

// Counted in elements of the cache.
__device__ __forceinline__ int64_t slot_index(const AttentionMath& math, int page, int kv_head, HeadKind kind,
                                              int slot) {
  const int64_t part = (int64_t{page} * math.kv_heads + kv_head) * 2 + (kind == HeadKind::value ? 1 : 0);
  return (part * kPageTokens + slot) * head_stride(math.head_dim);
}

// Still divided by the cache's scale.
__device__ __forceinline__ float read_cache(const CacheView& cache, int64_t index) {
  if (cache.type == CacheType::fp8) return from_e4m3(as<uint8_t>(cache.data + index));
  if (cache.type == CacheType::bf16) return low_bf16(as<uint16_t>(cache.data + 2 * index));
  return as<float>(cache.data + 4 * index);
}

// Returns what read_cache() will, but for rounding to bf16. Nothing is written if the index is negative.
__device__ __forceinline__ float write_cache(const CacheView& cache, HeadKind kind, int64_t index, float value) {
  if (cache.type == CacheType::fp8) {
    const uint8_t code = to_e4m3(value / (kind == HeadKind::key ? cache.key_scale : cache.value_scale));
    if (index >= 0) as<uint8_t>(cache.data + index) = code;
    return from_e4m3(code);
  }
  if (index >= 0 && cache.type == CacheType::bf16) as<uint16_t>(cache.data + 2 * index) = to_bf16(value);
  if (index >= 0 && cache.type == CacheType::float32) as<float>(cache.data + 4 * index) = value;
  return value;
}

// A warp works on one head, in a row of floats in shared memory.
class HeadPreparer {
 public:
  __device__ __forceinline__ HeadPreparer(const Attention& attention, float* values)
      : attention_(attention), values_(values) {}

  __device__ __forceinline__ void prepare(HeadKind kind, int head, int row, int position) {
    const AttentionMath& math = attention_.math;
    int first = head * math.head_dim;
    if (kind != HeadKind::query) first += math.q_width();
    if (kind == HeadKind::value) first += math.v_width();
    __syncwarp();
#pragma unroll 4
    for (int dim = lane_index(); dim < math.head_dim; dim += kWarpLanes) {
      values_[dim] = load(attention_.projected, row, first + dim);
    }
    factor_ = 1;
    if (kind == HeadKind::value) return normalize(attention_.v_norm);
    const NormView& norm = kind == HeadKind::query ? attention_.q_norm : attention_.k_norm;
    if (!math.norm_after_rotary) normalize(norm);
    rotate(position);
    if (math.norm_after_rotary) normalize(norm);
    if (kind == HeadKind::query && math.temperature_period != 0) {
      factor_ += math.temperature_gain * log1pf(static_cast<float>((position + 1) / math.temperature_period));
    }
  }

  // For dimensions that are the lane's number and some multiple of 32. Those past the head are zero.
  __device__ __forceinline__ float operator[](int dim) const {
    return dim < attention_.math.head_dim ? values_[dim] * factor_ : 0;
  }

 private:
  __device__ __forceinline__ void normalize(const NormView& norm) {
    if (!norm.enabled) return;
    const int dims = attention_.math.head_dim;
    float squares = 0;
    for (int dim = lane_index(); dim < dims; dim += kWarpLanes) squares += values_[dim] * values_[dim];
    const float factor = norm_factor(norm, warp_sum(squares), dims);
#pragma unroll 4
    for (int dim = lane_index(); dim < dims; dim += kWarpLanes) values_[dim] *= factor * norm_weight(norm, dim);
  }

  __device__ __forceinline__ void rotate(int position) {
    constexpr double kTurnsPerRadian = 0.15915494309189535;
    const Rotary& rotary = attention_.math.rotary;
    __syncwarp();
#pragma unroll 2
    for (int pair = lane_index(); pair < rotary.pairs; pair += kWarpLanes) {
      // Whole turns come off in double precision, which is far quicker than sincosf's way with a large angle.
      const double turns = static_cast<float>(position) * attention_.frequencies[pair] * kTurnsPerRadian;
      float sine = 0;
      float cosine = 0;
      sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
      const int low = rotary.adjacent ? 2 * pair : pair;
      const int high = low + (rotary.adjacent ? 1 : rotary.partner_offset);
      const float x = values_[low] * rotary.amplitude;
      const float y = values_[high] * rotary.amplitude;
      values_[low] = x * cosine - y * sine;
      values_[high] = y * cosine + x * sine;
    }
    __syncwarp();
  }

  const Attention& attention_;
  float* values_;
  float factor_ = 1;
};

// Scores are kept in powers of two. The running maximum starts finite, so that a masked score weighs exactly nothing.
inline constexpr float kLowestScore = -1e30F;

__device__ __forceinline__ float score_factor(const Attention& attention) {
  return attention.math.score_scale * attention.cache.key_scale * kLog2E;
}

// What turns a head's weighted sum of cached values into its output. `total` is the sum of 2^(score - most).
__device__ __forceinline__ float output_factor(const Attention& attention, int head, float most, float total) {
  if (attention.sinks != nullptr) total += exp2f(attention.sinks[head] * kLog2E - most);
  return attention.cache.value_scale / total;
}

__device__ __forceinline__ float output_gate(const Attention& attention, int row, int head, int dim) {
  const AttentionMath& math = attention.math;
  if (math.gate == OutputGate::none) return 1;
  const int index = math.gate == OutputGate::per_head ? head : head * math.head_dim + dim;
  const float gate = load(attention.projected, row, math.q_width() + math.k_width() + math.v_width() + index);
  return gate > 20 ? gate : log1pf(expf(gate));
}

__device__ __forceinline__ void write_output(const Attention& attention, int row, int head, int dim, float value) {
  store(attention.output, row, head * attention.math.head_dim + dim, value * output_gate(attention, row, head, dim));
}

}  // namespace nibble::cuda
