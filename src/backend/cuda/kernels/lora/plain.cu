#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/lora/lora.h"

// LoRA in float32, a row at a time.
namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;

struct PlainArgs {
  LoraProduct product;
  float* lows = nullptr;
};

// The block's row.
struct RowWork {
  int row = static_cast<int>(blockIdx.x);
  int expert;
  const float* slot = nullptr;

  __device__ explicit RowWork(const LoraProduct& product) : expert(product.routed() ? product.expert_of_row[row] : 0) {
    const int index = product.step.slot_of_row[row / product.choices];
    if (index != kAbsent) slot = &as<float>(product.slots + index * product.slot_bytes);
  }

  __device__ float* low(const PlainArgs& args, int operand) const {
    return args.lows + (int64_t{row} * args.product.count + operand) * args.product.max_rank();
  }
};

__global__ void __launch_bounds__(kThreads) plain_shrink_kernel(const __grid_constant__ PlainArgs args) {
  begin_kernel();
  const LoraProduct& product = args.product;
  const ProductInput& input = product.input;
  const RowWork work(product);
  if (work.expert < 0 || work.slot == nullptr) return;
  const int operand = static_cast<int>(blockIdx.y);
  const LoraFactors factors = product.operands[operand].of(work.expert);
  const float* row_factors = product.output.row_factors;
  for (int k = warp_index(); k < factors.rank; k += block_warps()) {
    const float* weights = work.slot + factors.a_offset + k * factors.a_stride();
    float sum = 0;
    float squares = 0;
    for (int col = lane_index(); col < factors.inputs; col += kWarpLanes) {
      const float value = load(input.rows, input.source_row(work.row), col);
      squares += value * value;
      sum += value * norm_weight(input.norm, col) * weights[col];
    }
    sum = warp_sum(sum) * norm_factor(input.norm, warp_sum(squares), factors.inputs);
    if (lane_index() == 0) work.low(args, operand)[k] = sum * (row_factors == nullptr ? 1 : row_factors[work.row]);
  }
}

__global__ void __launch_bounds__(kThreads) plain_expand_kernel(const __grid_constant__ PlainArgs args) {
  begin_kernel();
  const LoraProduct& product = args.product;
  const RowWork work(product);
  const int job = static_cast<int>(blockIdx.z);
  const int col = static_cast<int>(blockIdx.y) * kThreads + thread_index();
  if (work.expert < 0 || col >= product.operands[job].of(work.expert).outputs) return;
  const auto result = [&](int operand) {
    const LoraFactors factors = product.operands[operand].of(work.expert);
    const float* low = work.low(args, operand);
    float sum = 0;
    for (int k = 0; k < factors.rank && work.slot != nullptr; ++k) {
      sum += low[k] * work.slot[factors.b_offset() + k * factors.b_stride() + col];
    }
    return load(product.sums, work.row, product.first_col[operand] + col) + sum;
  };
  if (product.paired) {
    store(product.output.rows, work.row, col, activate(product.output.gating, result(0), result(1)));
  } else {
    store(product.sums, work.row, product.first_col[job] + col, result(job));
  }
}

}  // namespace

void add_lora_plain(Launcher& launcher, const LoraProduct& product, float* lows) {
  int widest = 0;
  for (const LoraOperand& operand : product.operands) widest = std::max(widest, operand.factors.outputs);
  launcher.launch(plain_shrink_kernel, {dim3(product.rows, product.count), kThreads}, PlainArgs{product, lows});
  launcher.launch(plain_expand_kernel, {dim3(product.rows, divide_up(widest, kThreads), product.jobs()), kThreads},
                  PlainArgs{product, lows});
}

}  // namespace nibble::cuda
