#include "backend/cuda/kernels/gemv/gemv.h"
#include "backend/cuda/kernels/gemv/resident.cuh"

namespace nibble::cuda {
namespace {

struct ResidentArgs {
  Product product;
  JobBlocks first_block{};
  ResidentPlan plan;
  bool input_settled = false;
};

template <class F>
__global__ void __launch_bounds__(kMaxResidentThreads, 2) resident_kernel(const __grid_constant__ ResidentArgs args) {
  if (!args.product.matrices.paired) allow_next_kernel();
  warm_arguments(args);
  const auto& [matrices, input, output, rows] = args.product;
  const ResidentPlan& plan = args.plan;
  const int job = job_of_block(args.first_block, matrices.jobs(), static_cast<int>(blockIdx.x));
  const int first_tile = (static_cast<int>(blockIdx.x) - args.first_block[job]) * plan.tiles;
  ResidentRun<F> run(plan);
  run.fetch(matrices.views[job + run.term()], first_tile);
  if (blockIdx.x % 32 == 0) prefetch_array(input.norm.weight, plan.matrix.inputs * 4);
  const std::byte* source = input.rows.at(input.source_row(0), 0);
  const ResidentResult result(plan, first_tile, matrices.views[job].rows);
  const int col = matrices.first_col[job] + result.row;
  if (!args.input_settled) await_earlier_kernels();
  allow_next_kernel();

  float factor = 1;
  if (input.rows.float32) {
    const float squares = stage_wide<F>(plan, source, input.norm.weight, thread_index(), block_threads());
    factor = norm_factor(input.norm, block_sum(squares), plan.matrix.inputs);
  } else {
    stage_narrow<F>(plan, 0, source, thread_index(), block_threads());
    __syncthreads();
  }
  run.multiply(0, factor, 1);
  if (result.exists) emit(output, 0, col, matrices.paired ? result.activated(output.gating) : result.sum());
  if (args.input_settled) await_earlier_kernels();
}

}  // namespace

bool multiply_resident(Launcher& launcher, const Product& product, bool input_settled) {
  const Matrices& matrices = product.matrices;
  const ProductInput& input = product.input;
  if (product.rows != 1 || matrices.routed() || (input.norm.enabled && !input.rows.float32)) return false;
  JobBlocks first_block{};
  const int tiles = deal_blocks(matrices, launcher.limits().multiprocessors, first_block);
  const ResidentPlan plan(matrices.views[0], tiles, matrices.paired ? 2 : 1, 1);
  // The rest is for a streaming gemv before or after it.
  if (!plan.fits(launcher.limits().block_shared_bytes / 3)) return false;
  with_resident_format(plan, [&]<class F>(F) {
    launcher.launch(resident_kernel<F>, plan.shape(dim3(first_block[matrices.jobs()])),
                    ResidentArgs{product, first_block, plan, input_settled});
  });
  return true;
}

}  // namespace nibble::cuda
