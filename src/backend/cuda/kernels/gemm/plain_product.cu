#include "backend/cuda/kernels/gemm/product_io.cuh"

// The float32 product. A warp takes one row of one matrix, and a few rows of the input.
namespace nibble::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kRowsAtOnce = 8;

struct PlainArgs {
  Product product;
  int matrix = 0;
  int rows_at_once = 0;
};

__global__ void __launch_bounds__(kWarps* kWarpLanes) plain_product_kernel(const __grid_constant__ PlainArgs args) {
  begin_kernel();
  const Product& product = args.product;
  const int first_row = static_cast<int>(blockIdx.x) * args.rows_at_once;
  const int rows = min(args.rows_at_once, product.rows - first_row);
  const int expert = product.matrices.routed() ? product.matrices.routing.expert_of_row[first_row] : 0;
  if (expert < 0) return;
  const MatrixView matrix = product.matrices.view(args.matrix, expert);
  const int matrix_row = static_cast<int>(blockIdx.y) * kWarps + warp_index();
  if (matrix_row >= matrix.rows) return;

  float sums[kRowsAtOnce] = {};
  for (int col = lane_index(); col < input_width(product.input, matrix); col += kWarpLanes) {
    const float weight = weight_at(matrix, matrix_row, col);
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (i < rows) sums[i] += weight * load(product.input.rows, product.input.source_row(first_row + i), col);
    }
  }
#pragma unroll
  for (int i = 0; i < kRowsAtOnce; ++i) {
    const float sum = warp_sum(sums[i]) * row_scale(matrix, matrix_row);
    if (i >= rows || lane_index() != 0) continue;
    emit(product.output, first_row + i, product.matrices.first_col[args.matrix] + matrix_row,
         sum * row_factor(product.output, first_row + i) + bias_at(matrix, matrix_row));
  }
}

}  // namespace

void multiply_plain(Launcher& launcher, const Product& product) {
  PlainArgs args{.product = product, .rows_at_once = product.matrices.routed() ? 1 : kRowsAtOnce};
  for (; args.matrix < product.matrices.count; ++args.matrix) {
    if (product.matrices.paired && args.matrix == 1) args.product.output.mode = OutputMode::gate;
    const dim3 blocks(divide_up(product.rows, args.rows_at_once),
                      divide_up(product.matrices.views[args.matrix].rows, kWarps));
    launcher.launch(plain_product_kernel, {blocks, kWarps * kWarpLanes}, args);
  }
}

}  // namespace nibble::cuda
