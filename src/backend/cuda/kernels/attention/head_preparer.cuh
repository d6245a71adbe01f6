#pragma once

#include "backend/cuda/kernels/attention/heads.cuh"

namespace nibble::cuda {

// Normalizes and rotates the heads of one position, for heads of up to kDims. It lives in shared memory, where a block
// sets it up before the projection is done, so that each head then takes one trip to memory.
template <int kDims>
class HeadPreparer {
 public:
  // So many neighbouring lanes, a team, work on a head. Each has every kTeamLanes-th octet.
  static constexpr int kTeamLanes = kDims <= 256 ? kDims / 8 : kWarpLanes;
  static constexpr int kOctets = kDims / 8 / kTeamLanes;

  __device__ __forceinline__ static int team() { return static_cast<int>(threadIdx.x / kTeamLanes); }
  __device__ __forceinline__ static int teams() { return static_cast<int>(blockDim.x / kTeamLanes); }
  __device__ __forceinline__ static int first_dim(int octet) {
    return 8 * (octet * kTeamLanes + static_cast<int>(threadIdx.x % kTeamLanes));
  }

  // The whole block takes part, and must then synchronize.
  __device__ __forceinline__ void set_up(const Attention& attention, int row, int position) {
    const AttentionMath& math = attention.math;
#pragma unroll 1
    for (int at = thread_index(); at < kDims; at += block_threads()) {
      const int inside = min(at, math.head_dim - 1);
      const int partner = math.norm_after_rotary ? inside : min(rope_partner(math.rotary, at), math.head_dim - 1);
      const float own[] = {norm_weight(attention.k_norm, inside), norm_weight(attention.v_norm, inside),
                           norm_weight(attention.q_norm, inside)};
      const float other[] = {norm_weight(attention.k_norm, partner), norm_weight(attention.q_norm, partner)};
      const float2 turn = rope_turn(math.rotary, attention.frequencies, at, position, attention.step.shifts(row));
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) {
        own_factors_[kind][at] = own[kind] * (kind == static_cast<int>(HeadKind::value) ? 1 : turn.x);
      }
      partner_factors_[0][at] = other[0] * turn.y;
      partner_factors_[1][at] = other[1] * turn.y;
      gains_[at] = turn.x * turn.x + turn.y * turn.y;
    }
    if (thread_index() == 0) temperature_ = query_temperature(math, position);
  }

  // Dimensions past the head are zero.
  __device__ __forceinline__ void prepare(const Attention& attention, HeadKind kind, int head, int row,
                                          Octet (&values)[kOctets]) const {
    const AttentionMath& math = attention.math;
    const bool rotates = kind != HeadKind::value;
    const int first = kind == HeadKind::query ? head * math.q_stride()
                                              : head * math.head_dim + math.q_width() + (rotates ? 0 : math.v_width());
    Octet partners[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      read(attention, row, first, first_dim(octet), values[octet], partners[octet]);
    }

    float squares = 0;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int at = first_dim(octet);
      const Octet own = Octet::from_floats(own_factors_[static_cast<int>(kind)] + at);
      const Octet other =
          rotates ? Octet::from_floats(partner_factors_[kind == HeadKind::query ? 1 : 0] + at) : Octet{};
      const Octet gains =
          math.norm_after_rotary && rotates ? Octet::from_floats(gains_ + at) : Octet{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = values[octet].values[i];
        squares += value * value * gains.values[i];
        value = value * own.values[i] + partners[octet].values[i] * other.values[i];
      }
    }
    const unsigned team_lanes = kAllLanes >> (kWarpLanes - kTeamLanes) << (lane_index() / kTeamLanes * kTeamLanes);
#pragma unroll
    for (int distance = kTeamLanes / 2; distance > 0; distance /= 2) {
      squares += __shfl_xor_sync(team_lanes, squares, distance);
    }
    const NormView& norm = kind == HeadKind::query ? attention.q_norm : rotates ? attention.k_norm : attention.v_norm;
    const float factor = norm_factor(norm, squares, math.head_dim) * (kind == HeadKind::query ? temperature_ : 1);
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) values[i / 8].values[i % 8] *= factor;
  }

  // Writes a prepared head to a slot of the cache, unless that is negative. The values become what read_cache() will
  // give, but for rounding to bf16.
  __device__ __forceinline__ static void cache(const Attention& attention, HeadKind kind, int64_t slot,
                                               Octet (&values)[kOctets]) {
    const CacheView& cache = attention.cache;
    const int end = slot < 0 ? 0 : head_stride(attention.math.head_dim);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int at = first_dim(octet);
      if (cache.type != CacheType::fp8) {
        const bool wide = cache.type == CacheType::float32;
        if (at < end) values[octet].store({cache.data + slot * (wide ? 4 : 2), 0, wide}, 0, at);
        continue;
      }
      const float scale = kind == HeadKind::key ? cache.key_scale : cache.value_scale;
      uint64_t codes = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint8_t code = to_e4m3(values[octet].values[i] / scale);
        values[octet].values[i] = from_e4m3(code);
        codes |= uint64_t{code} << (8 * i);
      }
      if (at < end) as<uint64_t>(cache.data + slot + at) = codes;
    }
  }

 private:
  static constexpr int kKinds = 3;

  // An octet of the head that starts at column `first`, and what each of its values is rotated with.
  __device__ __forceinline__ static void read(const Attention& attention, int row, int first, int at, Octet& values,
                                              Octet& partners) {
    const AttentionMath& math = attention.math;
    const Rotary& rotary = math.rotary;
    if ((math.head_dim | rotary.partner_offset) % 8 == 0) {
      const int partner = rotary.adjacent ? at : min(rope_partner(rotary, at), math.head_dim - 8);
      values = at < math.head_dim ? Octet::load(attention.projected, row, first + at) : Octet{};
      partners = at < math.head_dim ? Octet::load(attention.projected, row, first + partner) : Octet{};
#pragma unroll
      for (int i = 0; i < 8 && rotary.adjacent; ++i) partners.values[i] = values.values[i ^ 1];
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int partner = min(rope_partner(rotary, at + i), math.head_dim - 1);
      values.values[i] = at + i < math.head_dim ? load(attention.projected, row, first + at + i) : 0;
      partners.values[i] = at + i < math.head_dim ? load(attention.projected, row, first + partner) : 0;
    }
  }

  alignas(kChunkBytes) float own_factors_[kKinds][kDims];  // by HeadKind: the norm's weight times the cosine
  float partner_factors_[2][kDims];                        // for keys and queries: the partner's weight times the sine
  float gains_[kDims];                                     // what rotating multiplies a square by
  float temperature_;
};

}  // namespace nibble::cuda
