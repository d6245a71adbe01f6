#include "backend/cuda/kernels/gemv/resident.cuh"
#include "backend/cuda/kernels/moe/choice.cuh"
#include "backend/cuda/kernels/moe/resident_experts.h"

// Every block of both kernels makes the token's choices for itself, which is quicker than being told. So the second
// kernel fetches its weights while the first still runs, and a block of it has all the terms of a weighted sum.
namespace nibble::cuda {
namespace {

constexpr int kMaxLaneExperts = 8;

struct MixtureArgs {
  Mixture mixture;
  ResidentPlan plan;
};

__device__ __forceinline__ Chosen choose_any(const ExpertChoice& choice, int token) {
  return choice.router.experts <= 2 * kWarpLanes ? choose<2>(choice, token) : choose<kMaxLaneExperts>(choice, token);
}

// A block takes some tiles of the gate and up of one choice of one token.
template <class F>
__global__ void __launch_bounds__(kMaxResidentThreads, 2) gate_and_up_kernel(const __grid_constant__ MixtureArgs args) {
  __shared__ int expert;
  warm_arguments(args);
  const auto& [choice, up, down, input, gating, hidden, output, shared] = args.mixture;
  const ResidentPlan& plan = args.plan;
  const int first_tile = static_cast<int>(blockIdx.x) * plan.tiles;
  const int k = static_cast<int>(blockIdx.y);
  const int token = static_cast<int>(blockIdx.z);
  const bool routed = k < choice.router.top_k;
  ResidentRun<F> run(plan);
  const MatrixView* matrices = choice.matrices + run.term() * choice.all_experts();
  if (!routed) run.fetch(matrices[choice.router.experts], first_tile);
  prefetch_router(choice);
  if (blockIdx.x == 0) prefetch_array(input.norm.weight, up.inputs * 4);
  const ResidentResult result(plan, first_tile, up.rows);
  await_earlier_kernels();
  allow_next_kernel();  // no sooner, as it reads the logits and the shared output without waiting

  float squares = 0;
  if (warp_index() != 0) {
    squares = stage_wide<F>(plan, input.rows.at(token, 0), input.norm.weight, thread_index() - kWarpLanes,
                            block_threads() - kWarpLanes);
  } else if (routed) {
    const Chosen chosen = choose_any(choice, token);
    if (lane_index() == k) expert = chosen.expert;
  }
  squares = block_sum(squares);
  if (routed) run.fetch(matrices[expert], first_tile);
  run.multiply(0, norm_factor(input.norm, squares, up.inputs), 1);
  if (result.exists) store(hidden, token * choice.choices + k, result.row, result.activated(gating));
}

// A block takes the same tiles of the downs of all of one token's choices.
template <class F>
__global__ void __launch_bounds__(kMaxResidentThreads, 2) down_kernel(const __grid_constant__ MixtureArgs args) {
  __shared__ Chosen chosen[kWarpLanes];
  allow_next_kernel();
  warm_arguments(args);
  const auto& [choice, up, down, input, gating, hidden, output, shared] = args.mixture;
  const ResidentPlan& plan = args.plan;
  const int first_tile = static_cast<int>(blockIdx.x) * plan.tiles;
  const int token = static_cast<int>(blockIdx.y);
  if (warp_index() == 0) chosen[lane_index()] = choose_any(choice, token);
  ResidentRun<F> run(plan);
  __syncthreads();
  const auto [expert, weight] = chosen[run.term()];
  run.fetch(choice.matrices[2 * choice.all_experts() + expert], first_tile);
  const int term_threads = plan.tiles * plan.tile_warps * kWarpLanes;
  const std::byte* source = hidden.at(token * choice.choices + run.term(), 0);
  const ResidentResult result(plan, first_tile, down.rows);
  float shared_part = 0;
  if (shared.data != nullptr && result.exists) {
    shared_part = times_sigmoid(__ldcg(&as<float>(shared.at(token, result.row))),
                                __ldcg(&as<float>(choice.logits.at(token, choice.router.experts))));
  }
  await_earlier_kernels();

  stage_narrow<F>(plan, run.term(), source, thread_index() - run.term() * term_threads, term_threads);
  __syncthreads();
  run.multiply(run.term(), 1, weight);
  if (result.exists) emit(output, token, result.row, result.sum() + shared_part);
}

}  // namespace

bool mix_resident_experts(Launcher& launcher, const Mixture& mixture) {
  const ExpertChoice& choice = mixture.choice;
  const GpuLimits& limits = launcher.limits();
  const int rows = choice.token_count * choice.choices;
  if (mixture.down.rows == 0 || choice.router.weighs_input || choice.router.experts > kMaxLaneExperts * kWarpLanes ||
      rows > limits.multiprocessors) {
    return false;
  }
  const ResidentPlan up(mixture.up, divide_up(mixture.up.tiles(), limits.multiprocessors / rows), 2, 1);
  const ResidentPlan down(mixture.down, divide_up(mixture.down.tiles(), limits.multiprocessors / choice.token_count),
                          choice.choices, choice.choices);
  if (!up.fits(limits.block_shared_bytes) || !down.fits(limits.block_shared_bytes)) return false;
  with_resident_format(up, [&]<class F>(F) {
    launcher.launch(gate_and_up_kernel<F>,
                    up.shape(dim3(divide_up(mixture.up.tiles(), up.tiles), choice.choices, choice.token_count)),
                    MixtureArgs{mixture, up});
  });
  with_resident_format(down, [&]<class F>(F) {
    launcher.launch(down_kernel<F>, down.shape(dim3(divide_up(mixture.down.tiles(), down.tiles), choice.token_count)),
                    MixtureArgs{mixture, down});
  });
  return true;
}

}  // namespace nibble::cuda
