#include "backend/cuda/kernels/moe/choice.cuh"
#include "backend/cuda/kernels/moe/routing.h"

namespace nibble::cuda {
namespace {

constexpr int kChoiceWarps = 4;
constexpr int kSumThreads = 128;

template <int kLaneExperts>
__global__ void __launch_bounds__(kChoiceWarps* kWarpLanes)
    choose_experts_kernel(const __grid_constant__ ExpertChoice choice) {
  const int token = static_cast<int>(blockIdx.x) * kChoiceWarps + warp_index();
  const bool padding = token >= *choice.live_rows;
  prefetch_router(choice);
  begin_kernel();
  if (token < choice.token_count) write_choices<kLaneExperts>(choice, token, padding);
}

struct GroupArgs {
  Routing routing;
  int rows = 0;
};

// The sum over the block's earlier threads. `warp_totals` is scratch.
__device__ __forceinline__ int sum_before(int value, int* warp_totals) {
  int running = value;
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, running, distance);
    if (lane_index() >= distance) running += other;
  }
  if (lane_index() == kWarpLanes - 1) warp_totals[warp_index()] = running;
  __syncthreads();
  return running - value + __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? warp_totals[lane_index()] : 0);
}

// One block, with a thread for each expert. The order of an expert's rows varies, but no result depends on it.
__global__ void __launch_bounds__(kMaxExperts) group_rows_kernel(const __grid_constant__ GroupArgs args) {
  __shared__ int cursors[kMaxExperts];
  __shared__ int warp_totals[2][kWarpLanes];
  const Routing& routing = args.routing;
  const int expert = thread_index();
  cursors[expert] = 0;
  begin_kernel();
  __syncthreads();
  for (int row = thread_index(); row < args.rows; row += block_threads()) {
    if (routing.expert_of_row[row] >= 0) atomicAdd(&cursors[routing.expert_of_row[row]], 1);
  }
  __syncthreads();
  const int count = cursors[expert];
  const int tiles = divide_up(count, routing.tile_rows);
  const int first = sum_before(count, warp_totals[0]);
  const int first_tile = sum_before(tiles, warp_totals[1]);
  cursors[expert] = first;
  for (int tile = 0; tile < tiles; ++tile) {
    const int done = tile * routing.tile_rows;
    routing.tiles[first_tile + tile] = {expert, first + done, min(count - done, routing.tile_rows)};
  }
  if (expert == block_threads() - 1) *routing.tile_count = first_tile + tiles;
  __syncthreads();
  for (int row = thread_index(); row < args.rows; row += block_threads()) {
    if (routing.expert_of_row[row] >= 0) routing.sorted_rows[atomicAdd(&cursors[routing.expert_of_row[row]], 1)] = row;
  }
}

__global__ void __launch_bounds__(kSumThreads) sum_experts_kernel(const __grid_constant__ ExpertSum sum) {
  begin_kernel();
  const int token = static_cast<int>(blockIdx.x);
  const int col = 8 * (static_cast<int>(blockIdx.y) * kSumThreads + thread_index());
  if (col >= sum.width) return;
  Octet total = sum.accumulate ? Octet::load(sum.output, token, col) : Octet{};
  const bool has_shared = sum.shared.data != nullptr;
  const Octet shared = has_shared ? Octet::from_floats(sum.shared.at(token, col)) : Octet{};
  const float shared_logit = has_shared ? as<float>(sum.shared_logits.at(token, 0)) : 0;
#pragma unroll 4
  for (int row = token * sum.top_k; row < (token + 1) * sum.top_k; ++row) {
    // Loading even a row that was not written keeps the loads independent.
    const Octet part = Octet::load(sum.expert_outputs, row, col);
    const float weight = sum.weight_of_row == nullptr ? 1 : sum.weight_of_row[row];
    const bool present = sum.expert_of_row[row] >= 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) total.values[i] += present ? weight * part.values[i] : 0;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    total.values[i] += times_sigmoid(1, shared_logit) * shared.values[i];
  }
  if (col + 8 <= sum.width) return total.store(sum.output, token, col);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (col + i < sum.width) store(sum.output, token, col + i, total.values[i]);
  }
}

}  // namespace

void choose_experts(Launcher& launcher, const ExpertChoice& choice) {
  const auto kernel = with_lane_experts(choice.router, []<class N>(N) { return &choose_experts_kernel<N::value>; });
  launcher.launch(kernel, {dim3(divide_up(choice.token_count, kChoiceWarps)), kChoiceWarps * kWarpLanes}, choice);
}

void group_rows(Launcher& launcher, const Routing& routing, int rows, int experts) {
  const int threads = align_up(std::min(std::max(experts, rows), int{kMaxExperts}), kWarpLanes);
  launcher.launch(group_rows_kernel, {dim3(1), threads}, GroupArgs{routing, rows});
}

void sum_experts(Launcher& launcher, const ExpertSum& sum, int tokens) {
  launcher.launch(sum_experts_kernel, {dim3(tokens, divide_up(sum.width, 8 * kSumThreads)), kSumThreads}, sum);
}

}  // namespace nibble::cuda
