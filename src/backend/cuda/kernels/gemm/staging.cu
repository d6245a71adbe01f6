#include "backend/cuda/kernels/gemm/product_io.cuh"

// Getting rows into and out of the form that a matrix wants. A block takes one row.
namespace nibble::cuda {
namespace {

constexpr int kThreads = 512;

// The matrix that a row meets, or null.
__device__ const MatrixView* matrix_of_row(const Matrices& matrices, int row) {
  const int expert = matrices.routed() ? matrices.routing.expert_of_row[row] : 0;
  return expert < 0 ? nullptr : &matrices.view(0, expert);
}

// A rotation is applied in two parts: this one in place, by the whole block, and then rotated_at().
__device__ void begin_rotation(const RotationView& rotation, float* values, int count) {
  __syncthreads();
  if (rotation.matrix != nullptr) return;
  for (int half = 1; half < rotation.size; half *= 2) {
    for (int pair = thread_index(); pair < count / 2; pair += block_threads()) {
      const int low = pair / half * 2 * half + pair % half;
      const float difference = values[low] - values[low + half];
      values[low] += values[low + half];
      values[low + half] = difference;
    }
    __syncthreads();
  }
}

__device__ float rotated_at(const RotationView& rotation, const float* values, int index) {
  if (rotation.size == 0) return values[index];
  if (rotation.matrix == nullptr) return values[index] * rsqrtf(static_cast<float>(rotation.size));
  const int col = index % rotation.size;
  float sum = 0;
  for (int row = 0; row < rotation.size; ++row) {
    sum += values[index - col + row] * rotation.matrix[int64_t{row} * rotation.size + col];
  }
  return sum;
}

struct StageArgs {
  Product product;
  Rows staged;
  Rows work;
};

__device__ void stage_transformed(const StageArgs& args, const MatrixView& matrix, int row) {
  const ProductInput& input = args.product.input;
  const TransformView transforms = *matrix.transforms;
  const int width = matrix.inputs - transforms.input.before - transforms.input.after;
  const int source_row = input.source_row(row);
  float* values = &as<float>(args.work.at(row, 0));
  float squares = 0;
  for (int index = thread_index(); index < matrix.inputs; index += block_threads()) {
    const int col = index - transforms.input.before;
    float value = 0;
    if (col >= 0 && col < width) {
      value = load(input.rows, source_row, col);
      squares += value * value;
      value *= norm_weight(input.norm, col) * (transforms.input_factors == nullptr ? 1 : transforms.input_factors[col]);
    }
    values[index] = value;
  }
  const float factor = norm_factor(input.norm, block_sum(squares), width);
  begin_rotation(transforms.input, values, matrix.inputs);
  for (int col = thread_index(); col < matrix.cols; col += block_threads()) {
    const int index = matrix.column_order == nullptr ? col : matrix.column_order[col];
    const bool present = index >= 0 && index < matrix.inputs;
    store(args.staged, row, col, present ? factor * rotated_at(transforms.input, values, index) : 0);
  }
}

__device__ __forceinline__ void stage_plain(const StageArgs& args, const MatrixView& matrix, int row) {
  const ProductInput& input = args.product.input;
  const int source_row = input.source_row(row);
  const int first = 8 * thread_index();
  const int stride = 8 * block_threads();
  float squares = 0;
  const auto read = [&](int col) {
    return read_columns(input, matrix.column_order, matrix.inputs, source_row, col, squares);
  };
  // Most rows need only one octet from each thread, which is then not read twice.
  Octet octet = first < matrix.cols ? read(first) : Octet{};
  float factor = 1;
  if (input.norm.enabled) {
    for (int col = first + stride; col < matrix.cols; col += stride) read(col);
    factor = norm_factor(input.norm, block_sum(squares), matrix.inputs);
  }
  for (int col = first; col < matrix.cols; col += stride) {
    if (col != first) octet = read(col);
#pragma unroll
    for (float& value : octet.values) value *= factor;
    octet.store(args.staged, row, col);
  }
}

__global__ void __launch_bounds__(kThreads) stage_kernel(const __grid_constant__ StageArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  if (row == 0 && args.work.data == nullptr) {
    prefetch_array(args.product.input.norm.weight, args.product.matrices.views[0].inputs * 4);
  }
  begin_kernel();
  const MatrixView* matrix = matrix_of_row(args.product.matrices, row);
  if (matrix == nullptr) return;
  if (args.work.data != nullptr && matrix->transforms != nullptr) {
    stage_transformed(args, *matrix, row);
  } else {
    stage_plain(args, MatrixView(*matrix), row);
  }
}

struct QuantizeArgs {
  Product product;
  Rows staged;
  float* scales = nullptr;
};

__device__ __forceinline__ uint32_t quantize_pair(const Octet& octet, int pair, float factor, bool integer) {
  const float low = octet.values[2 * pair] * factor;
  const float high = octet.values[2 * pair + 1] * factor;
  return integer ? __byte_perm(__float2int_rn(low), __float2int_rn(high), 0x0040) : to_e4m3(low, high);
}

// A thread takes a step's 16 columns, and orders them as the lanes of the tensor cores hold the weights' codes.
__global__ void __launch_bounds__(2 * kThreads) quantize_kernel(const __grid_constant__ QuantizeArgs args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const MatrixView* found = matrix_of_row(args.product.matrices, row);
  if (found == nullptr) return;
  const MatrixView matrix = *found;
  const ProductInput& input = args.product.input;
  const int source_row = input.source_row(row);
  const int first = kStepCols * thread_index();
  const int stride = kStepCols * block_threads();
  float squares = 0;
  float highest = 0;
  Octet octets[2];
  const auto read = [&](int col) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      octets[half] = read_columns(input, matrix.column_order, matrix.inputs, source_row, col + 8 * half, squares);
    }
  };
  for (int col = first; col < matrix.cols; col += stride) {
    read(col);
#pragma unroll
    for (int i = 0; i < kStepCols; ++i) highest = fmaxf(highest, fabsf(octets[i / 8].values[i % 8]));
  }
  const bool integer = matrix.layout.codes == CodeKind::int8;
  const float scale = fmaxf(block_max(highest), 1e-30F) / (integer ? 127 : 448);
  squares = block_sum(squares);
  if (thread_index() == 0) {
    // The codes would hide a value that is not finite.
    args.scales[row] = isnan(squares) ? squares : scale * norm_factor(input.norm, squares, matrix.inputs);
  }
  for (int col = first; col < matrix.cols; col += stride) {
    if (stride < matrix.cols) read(col);
    const auto word = [&](int pair) {
      return __byte_perm(quantize_pair(octets[0], pair, 1 / scale, integer),
                         quantize_pair(octets[1], pair, 1 / scale, integer), 0x5410);
    };
    as<uint4>(args.staged.at(row, col / 2)) = {word(0), word(1), word(2), word(3)};
  }
}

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

void stage_input(Launcher& launcher, const Product& product, const Rows& staged, const Rows& work) {
  const int threads = std::min(align_up(product.matrices.views[0].cols / 8, kWarpLanes), int{kThreads});
  launcher.launch(stage_kernel, {dim3(product.rows), threads}, StageArgs{product, staged, work});
}

void quantize_input(Launcher& launcher, const Product& product, const Rows& staged, float* scales) {
  const int threads = std::min(align_up(product.matrices.views[0].cols / kStepCols, kWarpLanes), 2 * kThreads);
  launcher.launch(quantize_kernel, {dim3(product.rows), threads}, QuantizeArgs{product, staged, scales});
}

void rotate_output(Launcher& launcher, const Product& product, const Rows& sums) {
  launcher.launch(rotate_kernel, {dim3(product.rows), kThreads}, RotateArgs{product, sums});
}

}  // namespace nibble::cuda
