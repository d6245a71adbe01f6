#pragma once

#include "backend/cuda/kernels/gemv/gemv_work.cuh"
#include "backend/cuda/kernels/lora/chained.h"

// While a link stages its input, each block shrinks it by a part of one row of A, and publishes the sum. By the time
// the base's product is done all the sums are there, so no block waits. What B makes of them joins the results' biases.
namespace nibble::cuda {

inline constexpr int kChainedLoraWarps = ChainedLora::kPartCols / 8 / kWarpLanes;

// In shared memory. Its `slots` is the step's own slot.
struct ChainedLoraWork : ChainedLora {
  int job;
  float warp_sums[kChainedLoraWarps];

  // By one thread, early. It also brings the block's share of the factors into the L2 cache.
  __device__ __forceinline__ void set_up(const ChainedLora& lora, const GemvWork& link) {
    rank = 0;
    if (lora.rank == 0) return;
    static_cast<ChainedLora&>(*this) = lora;
    slots += *lora.slot * lora.slot_bytes;
    job = job_of_block(link.first_block, link.product.matrices.jobs(), static_cast<int>(blockIdx.x));
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const auto bytes = static_cast<int>(2 * (factors[index].end() - factors[index].a_offset));
      const int share = align_up(divide_up(bytes, static_cast<int>(gridDim.x)), kLineBytes);
      const int first = static_cast<int>(blockIdx.x) * share;
      if (first < bytes) prefetch_bulk(at(factors[index].a_offset) + first, min(share, bytes - first));
    }
  }

  __device__ __forceinline__ const std::byte* at(int64_t element) const { return slots + 2 * element; }
};

// A thread's octet of the block's item. The three steps lie apart, so that their trips to memory overlap the link's.
class ChainedShrink {
 public:
  __device__ __forceinline__ explicit ChainedShrink(ChainedLoraWork& work) : work_(work) {}

  // Before the input is ready.
  __device__ __forceinline__ void begin() {
    if (work_.rank != 0) fetch_factor(static_cast<int>(blockIdx.x));
  }

  __device__ __forceinline__ void fetch_input() {
    if (col_ < 0) return;
    const auto* from = &as<uint4>(work_.input + col_ * (work_.float32_input ? 4 : 2));
    input_[0] = __ldcg(from);
    if (work_.float32_input) input_[1] = __ldcg(from + 1);
  }

  // Only the higher ranks have more items than there are blocks.
  template <class Meet>
  __device__ __forceinline__ void publish(const Meet& meet) {
    if (work_.rank == 0) return;
#pragma unroll 1
    for (auto item = static_cast<int>(blockIdx.x); item < work_.items();) {
      const float sum = warp_sum(col_ < 0 ? 0 : product());
      if (lane_index() == 0) work_.warp_sums[warp_index()] = sum;
      meet();
      if (thread_index() == kChainedLoraWarps * kWarpLanes - 1) {
        float total = 0;
#pragma unroll
        for (const float part : work_.warp_sums) total += part;
        static_cast<volatile uint32_t*>(work_.lows)[item] = __float_as_uint(total);
      }
      item += static_cast<int>(gridDim.x);
      if (item >= work_.items()) break;
      fetch_factor(item);
      fetch_input();
      meet();
    }
  }

 private:
  __device__ __forceinline__ void fetch_factor(int item) {
    col_ = -1;
    if (item >= work_.items()) return;
    const int row = small_quotient(item, work_.parts);
    const int matrix = small_quotient(row, work_.rank);
    const LoraFactors& factors = work_.factors[matrix];
    const int k = row - matrix * work_.rank;
    const int col = (item - row * work_.parts) * ChainedLora::kPartCols + 8 * fresh_thread_index();
    if (k >= factors.rank || col >= factors.inputs) return;
    col_ = col;
    factor_ = __ldg(&as<uint4>(work_.at(factors.a_offset + k * factors.a_stride() + col)));
    weights_ =
        work_.norm_weight == nullptr ? Octet{{1, 1, 1, 1, 1, 1, 1, 1}} : Octet::from_floats(work_.norm_weight + col);
  }

  __device__ __forceinline__ float product() const {
    const Octet values = work_.float32_input ? Octet::from_floats(input_) : widened(input_[0]);
    const Octet factor = widened(factor_);
    const int present = work_.factors[0].inputs - col_;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += i < present ? values.values[i] * weights_.values[i] * factor.values[i] : 0;
    return sum;
  }

  __device__ __forceinline__ static Octet widened(uint4 pairs) {
    return Octet::load({reinterpret_cast<std::byte*>(&pairs)}, 0, 0);
  }

  ChainedLoraWork& work_;
  int col_ = -1;  // negative if the thread has nothing to do
  uint4 factor_;
  Octet weights_;
  uint4 input_[2];
};

// Lanes k and k + 16 both get the k-th value of A x from `first_rank` on.
__device__ __forceinline__ float gather_lows(const ChainedLoraWork& work, int matrix, int first_rank) {
  constexpr int kMaxPolls = 1 << 24;  // some seconds
  const int k = first_rank + lane_index() % 16;
  const int parts = k < work.rank ? work.parts : 0;
  const volatile uint32_t* lows = work.lows + (matrix * work.rank + k) * parts;
  for (int polls = 0; polls < kMaxPolls; ++polls) {
    float sum = 0;
    bool written = true;
#pragma unroll
    for (int pair = 0; pair < ChainedLora::kMaxParts / 2; ++pair) {
      const int part = 2 * pair + lane_index() / 16;
      const uint32_t bits = part < parts ? lows[part] : 0;
      written &= bits != ChainedLora::kUnwritten;
      sum += __uint_as_float(bits);
    }
    if (__all_sync(kAllLanes, written)) return sum + __shfl_xor_sync(kAllLanes, sum, 16);
  }
  __trap();
}

// Half of the warps take each side of a pair, and a lane has two results. Calls add(result, side, value).
template <class Add>
__device__ __forceinline__ void expand_chained(const ChainedLoraWork& work, const BlockWork& block, const Add& add) {
  constexpr int kSideWarps = kChainedLoraWarps / 2;
  const int side = uniform_warp_index() / kSideWarps;
  const int first = uniform_warp_index() % kSideWarps * 2 * kWarpLanes;
  const int results = block.tiles * kTileRows;
  if (work.rank == 0 || first >= results || (side == 1 && !block.paired)) return;
  const int matrix = work.job + side;
  const LoraFactors factors = work.factors[matrix];
  const int result = first + 2 * (fresh_thread_index() % kWarpLanes);
  const auto* b = &as<uint32_t>(work.at(factors.b_offset() + block.first_tile * kTileRows + min(result, results - 2)));
  const auto stride = static_cast<int>(factors.b_stride()) / 2;
  float2 sums{};
#pragma unroll 1
  for (int first_rank = 0; first_rank < factors.rank; first_rank += 16) {
    uint32_t pairs[16];
#pragma unroll
    for (int k = 0; k < 16; ++k) pairs[k] = first_rank + k < factors.rank ? __ldg(b + (first_rank + k) * stride) : 0;
    const float own = gather_lows(work, matrix, first_rank);
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      const float low = __shfl_sync(kAllLanes, own, k);
      sums = {sums.x + low * low_bf16(pairs[k]), sums.y + low * high_bf16(pairs[k])};
    }
  }
  if (result >= results) return;
  add(result, side, sums.x);
  add(result + 1, side, sums.y);
}

}  // namespace nibble::cuda
