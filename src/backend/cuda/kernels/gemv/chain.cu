#include <algorithm>

#include "backend/cuda/kernels/gemv/chain_ring.cuh"

namespace nibble::cuda {

constexpr int kReaderThreads = kChainWarps * kWarpLanes;

__device__ __forceinline__ void meet_readers() { meet_at(1, kReaderThreads); }

// The last to arrive turns the counter back to zero. The other blocks' writes show after the next meet_readers().
__device__ __forceinline__ void meet_other_blocks(const uint32_t* counter) {
  constexpr int kMaxPolls = 1 << 24;  // some seconds
  const int last = static_cast<int>(gridDim.x) - 1;
  meet_readers();
  if (thread_index() == kReaderThreads - 1 && count_in_order(counter, last) != last) {
    for (int polls = 0; is_raised(counter); ++polls) {
      if (polls == kMaxPolls) __trap();
    }
  }
  __syncwarp();
}

template <class F, bool kAdapted>
__device__ __forceinline__ void multiply_links(const ChainArgs& args) {
  ChainState& state = chain_state();
  ChainReader<F> ring(args);
  const LaneDecoding decoding(args.links[0].product.matrices.views[0]);
#pragma unroll 1
  for (int link = 0; link < args.count; ++link) {
    const BlockWork& work = state.works[link];
    const GemvBlock block(args.layout, work);
    const bool works_here = work.tiles != 0;
    const bool last = link + 1 == args.count;
    const Run run(work, uniform_warp_index());
    const bool writes = works_here && fresh_thread_index() < block.results();
    PlannedResult& result = state.results[fresh_thread_index()];
    if (writes) result = block.plan_result(fresh_thread_index());
    if (works_here) block.prefetch_factors();
    ChainedShrink shrink(state.loras[link]);
    if constexpr (kAdapted) shrink.begin();
    link == 0 ? await_earlier_kernels() : meet_readers();
    if constexpr (kAdapted) shrink.fetch_input();
    if (works_here) InputStager<kChainWarps>(work, state.squares, args.layout.input_at).stage();
    meet_readers();
    if (thread_index() == 0) state.staged_links = link + 1;
    if (last) allow_next_kernel();
    if constexpr (kAdapted) shrink.publish([] { meet_readers(); });
    const float norm = writes ? block.norm(result, state.squares) : 1;
    if (works_here) {
      block.multiply<F, true>(run, decoding, ring);
      ring.end_link(work.warp_units);
    }
    if (kAdapted && works_here) {
      expand_chained(state.loras[link], work, [&](int number, int side, float value) {
        state.results[number].biases[side] += value * block.norm(state.results[number], state.squares);
      });
    }
    meet_readers();
    if (writes) block.write(result, norm);
    if (!last) meet_other_blocks(args.arrivals + link);
  }
}

// The registers leave room for a block of attention. Code for adapters would slow the links that have none.
template <class F, bool kAdapted>
__global__ void __maxnreg__(80) chain_kernel(const __grid_constant__ ChainArgs args) {
  if constexpr (kHopperCode) {
    ChainState& state = chain_state();
    const int warp = uniform_warp_index();
    if (warp == kChainWarps) {
      for (int slot = lane_index(); slot < args.slots; slot += kWarpLanes) {
        init_barrier(ChainPlace{slot}.full(), 1);
        init_barrier(ChainPlace{slot}.empty(), 1);
      }
      fence_shared_for_engines(true);
    }
    state.squares.clear();
    if (thread_index() == 0) state.staged_links = 0;
    if (warp < args.count) find_work(args.links[warp], kChainWarps, kChainUnitsAtOnce, state.works[warp]);
    if (const int link = warp - kMaxChainLinks; kAdapted && link >= 0 && link < args.count && lane_index() == 0) {
      state.loras[link].set_up(args.loras[link], args.links[link]);
    }
    __syncthreads();
    if (warp < kChainWarps) return multiply_links<F, kAdapted>(args);

    ChainLoader<F> loader(args);
#pragma unroll 1
    for (int link = 0; link < args.count; ++link) loader.load_link(link);
    loader.look_ahead();
  }
}

void hold_chain(Launcher& launcher, const ChainArgs& args, const LaunchShape& shape) {
  const bool adapted = std::ranges::any_of(args.loras, [](const ChainedLora& lora) { return lora.rank != 0; });
  with_format(args.links[0].product.matrices.views[0].layout, [&]<class F>(F) {
    if constexpr (F::kCommon) launcher.hold(adapted ? chain_kernel<F, true> : chain_kernel<F, false>, shape, args);
  });
}

}  // namespace nibble::cuda
