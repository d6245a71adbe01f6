#include "backend/cuda/kernels/gemv/gemv_block.cuh"
#include "backend/cuda/kernels/gemv/pace.cuh"

namespace nibble::cuda {
namespace {

struct SharedState {
  BlockWork work;
  RowSquares squares;
  uint64_t barriers[kMaxGemvWarps][kMaxGemvSlots];
  volatile bool input_ready;
};
static_assert(sizeof(SharedState) <= kGemvInputAt);

__device__ __forceinline__ SharedState& shared_state() { return as<SharedState>(dynamic_shared()); }

// A warp's units on their way into shared memory. Each slot has a barrier that says when it is full.
//
// The ring may hold many units that have arrived, but few are ever on their way. More would only lengthen the queues
// in memory, where they hold up the input, and the warps that have fewer.
template <bool kBulk>
class Ring {
 public:
  static constexpr int kUnitsAtOnce = 1;

  __device__ __forceinline__ Ring(const GemvArgs& args, const BlockWork& work, const Run& run)
      : next_(run.first_address(work)),
        left_(run.units),
        unit_bytes_(work.matrix[0].layout.bytes),
        slots_(min(small_quotient(args.ring_bytes, unit_bytes_), kMaxGemvSlots)),
        depth_(min(gemv_depth(kBulk), slots_)),
        slots_at_(args.layout.rings_at + run.warp * args.ring_bytes),
        barriers_(shared_address(shared_state().barriers[run.warp])),
        policy_(cache_policy(true)) {
    fill_up_to(kBulk ? 2 : depth_);
  }

  __device__ __forceinline__ void fill_up_to(int units) {
#pragma unroll 1
    while (held_ < min(units, slots_)) fetch<0>();
  }

  __device__ __forceinline__ void fill_until_input_ready() {
#pragma unroll 1
    while (held_ < slots_ && left_ > 0) {
      const bool arrived = has_arrived(1);
      if (__any_sync(kAllLanes, shared_state().input_ready)) return;
      if (arrived) fetch<0>();
    }
  }

  __device__ __forceinline__ int unit_bytes() const { return unit_bytes_; }
  __device__ __forceinline__ int slots() const { return slots_; }

  __device__ __forceinline__ const std::byte* await_units() const {
    await_phase(barrier(take_), take_.parity);
    return dynamic_shared() + slots_at_ + take_.slot * unit_bytes_;
  }

  template <int kMinBytes>
  __device__ __forceinline__ void release_units() {
    advance(take_);
    if (--held_ < depth_ || (left_ > 0 && has_arrived(depth_))) fetch<kMinBytes>();
  }

 private:
  struct Place {
    int slot = 0;
    int parity = 0;
  };

  __device__ __forceinline__ uint32_t barrier(Place place) const { return barriers_ + 8 * place.slot; }

  __device__ __forceinline__ void advance(Place& place) const {
    if (++place.slot == slots_) place = {0, place.parity ^ 1};
  }

  // Whether the unit that was asked for `age` fetches ago is here.
  __device__ __forceinline__ bool has_arrived(int age) const {
    const Place place =
        put_.slot >= age ? Place{put_.slot - age, put_.parity} : Place{put_.slot - age + slots_, put_.parity ^ 1};
    return __all_sync(kAllLanes, phase_is_over(barrier(place), place.parity));
  }

  template <int kMinBytes>
  __device__ __forceinline__ void fetch() {
    __syncwarp();
    const uint32_t to = shared_address(dynamic_shared()) + slots_at_ + put_.slot * unit_bytes_;
    if constexpr (kBulk) {
      if (left_ > 0 && is_elected_lane()) {
        arrive_expecting(barrier(put_), unit_bytes_);
        copy_bulk(to, next_, unit_bytes_, barrier(put_), policy_);
      }
    } else if (left_ > 0) {
      constexpr int kWarpBytes = kWarpLanes * kChunkBytes;
      const int lane_at = lane_index() * kChunkBytes;
#pragma unroll
      for (int at = 0; at < kMinBytes; at += kWarpBytes) copy_chunk(to + lane_at + at, next_ + lane_at + at);
#pragma unroll 1
      for (int at = kMinBytes + lane_at; at < unit_bytes_; at += kWarpBytes) copy_chunk(to + at, next_ + at);
      arrive_after_copies(barrier(put_));
    }
    next_ += unit_bytes_;
    --left_;
    ++held_;
    advance(put_);
  }

  const std::byte* next_;
  int left_;  // to fetch
  int unit_bytes_;
  int slots_;
  int depth_;  // units on their way
  int slots_at_;
  uint32_t barriers_;
  uint64_t policy_;
  int held_ = 0;  // fetched and not yet released
  Place take_;
  Place put_;
};

// By one warp, while the input is awaited and the rings are full. It brings the rest of the block's weights into the L2
// cache, and then a third of the next product's. Lane w has warp w's run.
__device__ __forceinline__ void use_idle_memory(const Lookahead& next, const BlockWork& work, int slots) {
  constexpr int kPieceBytes = 1024;
  Pace pace;
  const auto bring = [&](const std::byte* from, int bytes, bool exists) {
    while (!__any_sync(kAllLanes, shared_state().input_ready)) {
      if (!pace.allows(block_warps() * bytes)) continue;
      if (exists && lane_index() < block_warps()) prefetch_bulk(from, bytes);
      return true;
    }
    return false;
  };
  const Run run(work, lane_index());
  const int unit_bytes = work.matrix[0].layout.bytes;
#pragma unroll 1
  for (int unit = slots; unit < work.warp_units; ++unit) {
    if (!bring(run.first_address(work) + unit * unit_bytes, unit_bytes, unit < run.units)) return;
  }
  const std::byte* next_run = next.run(static_cast<int>(blockIdx.x) * block_warps() + lane_index());
#pragma unroll 1
  for (int at = next.run_bytes - kPieceBytes; at >= next.share_bytes; at -= 3 * kPieceBytes) {
    if (!bring(next_run + at, kPieceBytes, true)) return;
  }
}

template <bool kBulk>
__global__ void __launch_bounds__(kMaxGemvWarps* kWarpLanes, 2) gemv_kernel(const __grid_constant__ GemvArgs args) {
  auto& [work, squares, barriers, input_ready] = shared_state();
  warm_arguments(args);
  if (thread_index() < kMaxGemvWarps * kMaxGemvSlots) {
    init_barrier(shared_address(barriers) + 8 * thread_index(), kBulk ? 1 : kWarpLanes);
    if constexpr (kBulk) fence_shared_for_engines(true);
  }
  squares.clear();
  if (args.work.product.matrices.routed() && !args.settled.routing) await_earlier_kernels();
  if (warp_index() == 0) {
    find_work(args.work, block_warps(), 1, work);
    if (lane_index() == 0) input_ready = false;
  }
  __syncthreads();
  if (work.tiles == 0) return await_earlier_kernels();

  const Run run(work, uniform_warp_index());
  Ring<kBulk> ring(args, work, run);
  const LaneDecoding decoding(work.matrix[0]);
  const GemvBlock block(args.layout, work);
  block.prefetch_factors();
  // Waiting blocks a warp, so one does it for the others, which meanwhile fetch weights.
  const bool watches = run.warp == block_warps() - 1;
  if (args.settled.input) {
    __threadfence();  // drops what the multiprocessor has cached of the input's earlier values
  } else {
    if (kBulk && !watches) ring.fill_until_input_ready();
    if (kBulk && run.warp == 0 && !args.work.product.matrices.routed()) {
      use_idle_memory(args.lookahead, work, ring.slots());
    }
    await_earlier_kernels();
    input_ready = true;
  }
  if (args.small) allow_next_kernel();
  InputStager<0>(work, squares, args.layout.input_at).stage();
  __syncthreads();
  // Any sooner, and the next kernel's weights would hold up the input. This also settles the routing for it.
  allow_next_kernel();
  ring.fill_up_to(watches ? kMaxGemvSlots : gemv_depth(kBulk));
  with_format(work.matrix[0].layout, [&]<class F>(F) {
    if constexpr (F::kInteger && F::kCommon) {
      if (work.rows == 1) return block.multiply<F, true>(run, decoding, ring);
    }
    block.multiply<F, false>(run, decoding, ring);
  });
  if (const Lookahead& next = args.lookahead; kBulk && next.share_bytes != 0 && is_elected_lane()) {
    prefetch_bulk(next.run(static_cast<int>(blockIdx.x) * block_warps() + run.warp), next.share_bytes);
  }
  // The first results are planned while other warps still multiply.
#pragma unroll 1
  for (int first = 0; first < block.results(); first += block_threads()) {
    const PlannedResult result = block.plan_result(first + fresh_thread_index());
    const float norm = block.norm(result, squares);
    if (first == 0) __syncthreads();
    block.write(result, norm);
  }
  if (args.settled.input) await_earlier_kernels();
}

}  // namespace

void hold_gemv(Launcher& launcher, const GemvArgs& args, const LaunchShape& shape) {
  launcher.hold(launcher.limits().hopper ? gemv_kernel<true> : gemv_kernel<false>, shape, args);
}

}  // namespace nibble::cuda
