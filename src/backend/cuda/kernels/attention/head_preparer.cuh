#pragma once

#include "backend/cuda/kernels/attention/heads.cuh"

namespace nibble::cuda {

// Normalizes and rotates the heads of one position, for heads of up to kDims. It lives in shared memory, where a block
// sets it up before the projection is done, so that each head then takes one trip to memory.
template <int kDims>
class HeadPreparer {
 public:
  // So many neighbouring lanes, a team, work on a head. Each has every kTeamLanes-th dimension.
  static constexpr int kTeamLanes = kDims <= 128 ? 16 : kWarpLanes;
  static constexpr int kLaneDims = kDims / kTeamLanes;

  __device__ __forceinline__ static int team() { return static_cast<int>(threadIdx.x / kTeamLanes); }
  __device__ __forceinline__ static int teams() { return static_cast<int>(blockDim.x / kTeamLanes); }
  __device__ __forceinline__ static int dim(int i) {
    return i * kTeamLanes + static_cast<int>(threadIdx.x % kTeamLanes);
  }

  // The whole block takes part, and must then synchronize.
  __device__ __forceinline__ void set_up(const Attention& attention, int position) {
    const AttentionMath& math = attention.math;
#pragma unroll 1
    for (int at = thread_index(); at < kDims; at += block_threads()) {
      const int inside = min(at, math.head_dim - 1);
      const float weights[] = {norm_weight(attention.k_norm, inside), norm_weight(attention.v_norm, inside),
                               norm_weight(attention.q_norm, inside)};
      turns_[at] = rope_turn(math.rotary, attention.frequencies, at, position);
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) weights_[kind][at] = weights[kind];
    }
    if (thread_index() == 0) temperature_ = query_temperature(math, position);
  }

  // Dimensions past the head are zero.
  __device__ __forceinline__ void prepare(const Attention& attention, HeadKind kind, int head, int row,
                                          float (&values)[kLaneDims]) const {
    const AttentionMath& math = attention.math;
    const bool rotates = kind != HeadKind::value;
    const int first = kind == HeadKind::query ? head * math.q_stride()
                                              : head * math.head_dim + math.q_width() + (rotates ? 0 : math.v_width());
    const auto partner_of = [&](int at) { return rope_partner(math.rotary, at); };
    const int last = math.head_dim - 1;
    float partners[kLaneDims];
    const auto load_all = [&](const auto& read) {
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i) {
        values[i] = read(min(dim(i), last));
        partners[i] = read(min(partner_of(dim(i)), last));
      }
    };
    const std::byte* from = attention.projected.at(row, first);
    if (attention.projected.float32) {
      load_all([&](int at) { return (&as<float>(from))[at]; });
    } else {
      load_all([&](int at) { return low_bf16((&as<uint16_t>(from))[at]); });
    }

    const float* weights = weights_[static_cast<int>(kind)];
    const bool norm_last = math.norm_after_rotary;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) {
      const float2 turn = rotates ? turns_[dim(i)] : float2{1, 0};
      const float weight = dim(i) <= last ? weights[dim(i)] : 0;
      const float partner_weight = norm_last ? weight : weights[min(partner_of(dim(i)), last)];
      const float measured = norm_last ? values[i] * turn.x + partners[i] * turn.y : values[i];
      squares += dim(i) <= last ? measured * measured : 0;
      values[i] = values[i] * weight * turn.x + partners[i] * partner_weight * turn.y;
    }
    const unsigned team_lanes = kAllLanes >> (kWarpLanes - kTeamLanes) << (lane_index() / kTeamLanes * kTeamLanes);
#pragma unroll
    for (int distance = kTeamLanes / 2; distance > 0; distance /= 2) {
      squares += __shfl_xor_sync(team_lanes, squares, distance);
    }
    const NormView& norm = kind == HeadKind::query ? attention.q_norm : rotates ? attention.k_norm : attention.v_norm;
    const float factor = norm_factor(norm, squares, math.head_dim) * (kind == HeadKind::query ? temperature_ : 1);
#pragma unroll
    for (float& value : values) value *= factor;
  }

  // Writes a prepared head to a slot of the cache, unless that is negative. The values become what read_cache() will
  // give, but for rounding to bf16.
  __device__ __forceinline__ static void cache(const Attention& attention, HeadKind kind, int64_t slot,
                                               float (&values)[kLaneDims]) {
    const CacheView& cache = attention.cache;
    const int end = slot < 0 ? 0 : head_stride(attention.math.head_dim);
    const auto write_all = [&](auto* elements, const auto& encode) {
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i) {
        const auto element = encode(values[i]);
        if (dim(i) < end) elements[slot + dim(i)] = element;
      }
    };
    if (cache.type == CacheType::bf16) {
      return write_all(&as<uint16_t>(cache.data), [](float value) { return to_bf16(value); });
    }
    if (cache.type == CacheType::float32) return write_all(&as<float>(cache.data), [](float value) { return value; });
    const float scale = kind == HeadKind::key ? cache.key_scale : cache.value_scale;
    write_all(&as<uint8_t>(cache.data), [&](float& value) {
      const uint8_t code = to_e4m3(value / scale);
      value = from_e4m3(code);
      return code;
    });
  }

 private:
  static constexpr int kKinds = 3;

  alignas(kChunkBytes) float2 turns_[kDims];
  float weights_[kKinds][kDims];  // of the norms, by HeadKind
  float temperature_;
};

}  // namespace nibble::cuda
