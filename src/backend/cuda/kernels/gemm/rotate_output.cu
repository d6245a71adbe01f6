#include "backend/cuda/kernels/gemm/staging.cuh"

// The rotation of a product's output. A block takes one row.
namespace nibble::cuda {
namespace {

constexpr int kThreads = 512;

struct RotateArgs {
  Product product;
  Rows sums;
};

__global__ void __launch_bounds__(kThreads) rotate_kernel(const __grid_constant__ RotateArgs args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const MatrixView* matrix = matrix_of_row(args.product.matrices, row);
  if (matrix == nullptr) return;
  const RotationView rotation = matrix->transforms == nullptr ? RotationView{} : matrix->transforms->output;
  float* values = &as<float>(args.sums.at(row, 0));
  begin_rotation(rotation, values, matrix->rows);
  for (int col = thread_index(); col < matrix->rows - rotation.before - rotation.after; col += block_threads()) {
    emit(args.product.output, row, args.product.matrices.first_col[0] + col,
         rotated_at(rotation, values, col + rotation.before));
  }
}

}  // namespace

void rotate_output(Launcher& launcher, const Product& product, const Rows& sums) {
  launcher.launch(rotate_kernel, {dim3(product.rows), kThreads}, RotateArgs{product, sums});
}

}  // namespace nibble::cuda
