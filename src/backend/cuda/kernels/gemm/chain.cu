#include "backend/cuda/kernels/gemm/chain_ring.cuh"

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

__device__ __forceinline__ void prefetch_addition(const Addition& addition) {
  const int col = fresh_thread_index() * kLineBytes / 4;
  if (col < addition.width && addition.norm.weight != nullptr) prefetch_line(addition.norm.weight + col);
  if (col == 0 && addition.scale != nullptr) prefetch_line(addition.scale);
}

// Every block works out the norm, and adds its own few columns. Inlined, this would take registers from the products.
__device__ __noinline__ void add_columns(const Addition& addition) {
  constexpr int kBatch = 6;
  const int share = divide_up(addition.width, static_cast<int>(gridDim.x));
  const int col = static_cast<int>(blockIdx.x) * share + thread_index();
  const bool own = thread_index() < share && col < addition.width;
  const float weight = own ? norm_weight(addition.norm, col) * addition.factor : 0;
  const float scale = addition.scale == nullptr ? 1 : *addition.scale;
  const float* input = &as<float>(addition.input.data);
  float* output = &as<float>(addition.output.data);
  meet_readers();
  const float value = own ? __ldcg(input + col) : 0;
  const float old = own && addition.accumulate ? __ldcg(output + col) : 0;
  float squares = 0;
  for (int first = 4 * thread_index(); addition.norm.enabled && first < addition.width;
       first += 4 * kBatch * kReaderThreads) {
#pragma unroll
    for (int at = first; at < first + 4 * kBatch * kReaderThreads; at += 4 * kReaderThreads) {
      const float4 four = at < addition.width ? __ldcg(reinterpret_cast<const float4*>(input + at)) : float4{};
      squares += four.x * four.x + four.y * four.y + four.z * four.z + four.w * four.w;
    }
  }
  chain_state().squares.publish(0, squares);
  meet_readers();
  const float factor = norm_factor(addition.norm, chain_state().squares.total(0), addition.width);
  if (own) output[col] = (old + value * weight * factor) * scale;
}

template <class F>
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
    link == 0 ? await_earlier_kernels() : meet_readers();
    if (works_here) InputStager<kChainWarps>(work, state.squares, args.layout.input_at).stage();
    meet_readers();
    if (thread_index() == 0) state.staged_links = link + 1;
    if (last) allow_next_kernel();
    if (!last && blockIdx.x == 0) prefetch_addition(args.additions[link]);
    const float norm = writes ? block.norm(result, state.squares) : 1;
    if (works_here) {
      block.multiply<F, true>(run, decoding, ring);
      ring.end_link(work.warp_units);
    }
    meet_readers();
    if (writes) block.write(result, norm);
    if (last) break;
    meet_other_blocks(args.arrivals + 2 * link);
    if (args.additions[link].width == 0) continue;
    add_columns(args.additions[link]);
    meet_other_blocks(args.arrivals + 2 * link + 1);
  }
}

// The registers leave room for a block of attention.
template <class F>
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
    __syncthreads();
    if (warp < kChainWarps) return multiply_links<F>(args);

    ChainLoader<F> loader(args);
#pragma unroll 1
    for (int link = 0; link < args.count; ++link) loader.load_link(link);
    loader.look_ahead();
  }
}

void hold_chain(Launcher& launcher, const ChainArgs& args, const LaunchShape& shape) {
  with_format(args.links[0].product.matrices.views[0].layout, [&]<class F>(F) {
    if constexpr (F::kCommon) launcher.hold(chain_kernel<F>, shape, args);
  });
}

}  // namespace nibble::cuda
