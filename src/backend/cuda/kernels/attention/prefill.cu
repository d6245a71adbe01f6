#include "backend/cuda/kernels/attention/query_tile.cuh"

// FlashAttention for prefill, on any GPU from Ampere on. A block takes 16 queries for each warp, and its warps share
// two stages of pages.
namespace nibble::cuda {
namespace {

constexpr int kMaxWarps = 4;

template <class Tiling>
constexpr int kStagePages = Tiling::kDims <= 128 ? 4 : 512 / Tiling::kDims;

// The results pass through shared memory, so that one rolled loop can gate them and write whole rows.
template <class Tiling>
__device__ __forceinline__ void write_tile(const Attention& attention, const QueryTile& tile, int part,
                                           const WarpAttention<Tiling>& state, float* results) {
  constexpr int kStride = Tiling::kValueDims + 8;
  const int lane = lane_index();
  const int first = tile.first + warp_index() * kWarpQueries;
  const bool by_element = attention.math.head_dim % 8 != 0;
  const OutputGate gate = attention.math.gate;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = min(first + lane / 4 + 8 * half, tile.end - 1);
    float factor = output_factor(attention, tile.head(query), state.most[half], state.total[half]);
    if (!by_element && gate == OutputGate::per_head) {
      factor *= output_gate(attention, tile.row(query), tile.head(query), 0);
    }
#pragma unroll
    for (int i = 0; i < Tiling::kValueDims / 8; ++i) {
      *reinterpret_cast<float2*>(results + (lane / 4 + 8 * half) * kStride + 8 * i + lane % 4 * 2) = {
          state.sums[i][2 * half] * factor, state.sums[i][2 * half + 1] * factor};
    }
  }
  __syncwarp();
  const int run = by_element ? 1 : 8;
  for (int index = lane * run; index < kWarpQueries * Tiling::kValueDims; index += kWarpLanes * run) {
    const int query = first + index / Tiling::kValueDims;
    const int dim = part * Tiling::kValueDims + index % Tiling::kValueDims;
    if (query >= tile.end || dim >= attention.math.head_dim) continue;
    const float* result = results + index / Tiling::kValueDims * kStride + index % Tiling::kValueDims;
    if (by_element) {
      write_output(attention, tile.row(query), tile.head(query), dim, *result);
      continue;
    }
    Octet octet = Octet::from_floats(result);
    if (gate == OutputGate::per_element || gate == OutputGate::after_query) {
      const Octet gates =
          Octet::load(attention.projected, tile.row(query), gate_column(attention.math, tile.head(query), dim));
#pragma unroll
      for (int i = 0; i < 8; ++i) octet.values[i] *= gate_factor(attention.math, gates.values[i]);
    }
    octet.store(attention.output, tile.row(query), tile.head(query) * attention.math.head_dim + dim);
  }
}

template <class Tiling>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes) prefill_kernel(const __grid_constant__ Attention attention) {
  constexpr int kPages = kStagePages<Tiling>;
  constexpr int kStageBytes = kPages * Tiling::kPageBytes;
  begin_kernel();
  // Later tokens see more keys, so they go first.
  const int columns = attention.math.kv_heads * Tiling::kParts;
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int part = block % Tiling::kParts;
  const QueryTile tile =
      find_prompt_tile(attention, block / columns, block_warps() * kWarpQueries, block % columns / Tiling::kParts);
  if (tile.first >= tile.end) return;

  const PositionRange range = tile.keys(attention);
  const PageLoader<Tiling> loader{attention, {attention, tile.sequence, tile.kv_head}, part};
  std::byte* queries = dynamic_shared() + 2 * kStageBytes;
  const auto load_stage = [&](int stage, int first_page) {
#pragma unroll 1
    for (int page = warp_index(); page < kPages && kPages >= kMaxWarps; page += block_warps()) {
      loader.load(dynamic_shared() + stage * kStageBytes + page * Tiling::kPageBytes, first_page + page, range,
                  lane_index(), kWarpLanes);
    }
#pragma unroll 1
    for (int page = 0; page < kPages && kPages < kMaxWarps; ++page) {
      loader.load(dynamic_shared() + stage * kStageBytes + page * Tiling::kPageBytes, first_page + page, range,
                  thread_index(), block_threads());
    }
    commit_copies();
  };
  load_queries<Tiling::kDims, kWarpQueries>(attention, tile, warp_index() * kWarpQueries, queries);
  load_stage(0, range.first / kPageTokens);

  const int query = tile.first + warp_index() * kWarpQueries + lane_index() / 4;
  const PositionRange visible[] = {tile.seen_by(query, attention), tile.seen_by(query + 8, attention)};
  WarpAttention<Tiling> state;
  int stage = 0;
  for (int page = range.first / kPageTokens; page <= range.last / kPageTokens; page += kPages, stage ^= 1) {
    await_copies<0>();
    __syncthreads();
    if (page + kPages <= range.last / kPageTokens) load_stage(stage ^ 1, page + kPages);
    state.template attend<kPages>(shared_address(queries) + warp_index() * Tiling::kKeyBytes,
                                  shared_address(dynamic_shared()) + stage * kStageBytes, page * kPageTokens, visible,
                                  attention);
  }
  state.finish();
  __syncthreads();
  write_tile(attention, tile, part, state,
             &as<float>(dynamic_shared()) + warp_index() * kWarpQueries * (Tiling::kValueDims + 8));
}

}  // namespace

void attend_prefill(Launcher& launcher, const Attention& attention) {
  with_head_tiling(attention.math.head_dim, [&]<class Tiling>(Tiling) {
    const auto shared_bytes = [](int warps) {
      return 2 * kStagePages<Tiling> * Tiling::kPageBytes + warps * Tiling::kKeyBytes;
    };
    const int warps = shared_bytes(kMaxWarps) <= launcher.limits().block_shared_bytes ? kMaxWarps : kMaxWarps / 2;
    const int tiles = prompt_tiles(attention, warps * kWarpQueries);
    launcher.launch(prefill_kernel<Tiling>,
                    {dim3(tiles * attention.math.kv_heads * Tiling::kParts), warps * kWarpLanes, shared_bytes(warps)},
                    attention);
  });
}

}  // namespace nibble::cuda
