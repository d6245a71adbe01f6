#include "backend/cuda/kernels/lora/factors.cuh"

// LoRA for so few rows that nothing matters but the number of trips to memory, and of instructions once the base's
// product has ended. Like fused.cu, it runs beside that product, and its later blocks wait for the earlier ones.
//
// A block that shrinks has one rank of one row. It publishes its value in one word with the launch's tag, which needs
// no fence and no counter. A thread that expands has two columns.
namespace nibble::cuda {
namespace {

constexpr int kRowThreads = 256;
constexpr int kRowWarps = kRowThreads / kWarpLanes;
constexpr int kHeldRanks = 16;

struct ByRowArgs {
  LoraProduct product;
  int rank = 0;
  JobBlocks first_block{};  // for each row, of those that expand
  uint64_t* lows = nullptr;
  uint32_t launch = 0;
  bool settled = false;
};

struct RowWork {
  int row;
  int expert;
  uint32_t tag;
  const uint16_t* slot = nullptr;

  __device__ __forceinline__ RowWork(const ByRowArgs& args, int index)
      : row(index),
        expert(args.product.routed() ? __ldcg(args.product.expert_of_row + index) : 0),
        tag(*args.product.step.number * kMaxLoraLaunches + args.launch) {
    const LoraProduct& product = args.product;
    const int number = product.step.slot_of_row[small_quotient(row, product.choices)];
    if (number != kAbsent && expert >= 0) slot = &as<uint16_t>(product.slots + number * product.slot_bytes);
  }

  __device__ __forceinline__ volatile uint64_t* low(const ByRowArgs& args, int operand, int k) const {
    return args.lows + (row * args.product.count + operand) * args.rank + k;
  }
};

// Past the multiprocessor's cache, which may hold the row's earlier values.
__device__ __forceinline__ Octet load_anew(const Rows& rows, int row, int col) {
  if (rows.float32) {
    const float4 halves[2] = {__ldcg(&as<float4>(rows.at(row, col))), __ldcg(&as<float4>(rows.at(row, col + 4)))};
    return Octet::from_floats(halves);
  }
  uint4 pairs = __ldcg(&as<uint4>(rows.at(row, col)));
  return Octet::load({reinterpret_cast<std::byte*>(&pairs)}, 0, 0);
}

__device__ __forceinline__ void shrink_row(const ByRowArgs& args, const RowWork& work, int block) {
  __shared__ float2 warp_sums[kRowWarps];
  const ProductInput& input = args.product.input;
  const int operand = small_quotient(block, args.rank);
  const int k = block - operand * args.rank;
  const LoraFactors factors = args.product.operands[operand].of(work.expert);
  if (k >= factors.rank) return;
  const Rows a{const_cast<std::byte*>(reinterpret_cast<const std::byte*>(work.slot + factors.a_offset)),
               static_cast<int>(factors.a_stride())};
  const int source_row = input.source_row(work.row);
  if (!args.settled) await_earlier_kernels();
  float sum = 0;
  float squares = 0;
  with_type(input.rows, [&](const Rows& rows) {
#pragma unroll 1
    for (int first = 8 * thread_index(); first < factors.inputs; first += 16 * kRowThreads) {
#pragma unroll
      for (int col = first; col < first + 16 * kRowThreads; col += 8 * kRowThreads) {
        const int loaded = col < factors.inputs ? col : first;
        const Octet values = load_anew(rows, source_row, loaded);
        const Octet factor = Octet::load(a, k, loaded);
        const Octet weights = input.norm.weight == nullptr ? Octet{{1, 1, 1, 1, 1, 1, 1, 1}}
                                                           : Octet::from_floats(input.norm.weight + loaded);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (col + i >= factors.inputs) continue;
          squares += values.values[i] * values.values[i];
          sum += values.values[i] * weights.values[i] * factor.values[i];
        }
      }
    }
  });
  const float2 own{warp_sum(sum), warp_sum(squares)};
  if (lane_index() == 0) warp_sums[warp_index()] = own;
  __syncthreads();
  if (thread_index() != 0) return;
  float2 total{};
#pragma unroll
  for (const float2 part : warp_sums) total = {total.x + part.x, total.y + part.y};
  const float* row_factors = args.product.output.row_factors;
  const float low = total.x * norm_factor(input.norm, total.y, factors.inputs) *
                    (row_factors == nullptr ? 1 : __ldcg(row_factors + work.row));
  *work.low(args, operand, k) = uint64_t{work.tag} << 32 | __float_as_uint(low);
}

// Its weights are on their way while the warp waits for the values that they multiply.
__device__ __forceinline__ float2 expand_pair(const ByRowArgs& args, const RowWork& work, int operand, int col) {
  const LoraFactors factors = args.product.operands[operand].of(work.expert);
  const int stride = static_cast<int>(factors.b_stride()) / 2;
  float2 sums{};
#pragma unroll 1
  for (int first = 0; first < factors.rank && work.slot != nullptr; first += kHeldRanks) {
    const auto* b = reinterpret_cast<const uint32_t*>(work.slot + factors.b_offset()) + min(col / 2, stride - 1);
    uint32_t pairs[kHeldRanks];
#pragma unroll
    for (int k = 0; k < kHeldRanks; ++k) pairs[k] = first + k < factors.rank ? __ldg(b + (first + k) * stride) : 0;
    const volatile uint64_t* published =
        work.low(args, operand, min(first + lane_index() % kHeldRanks, factors.rank - 1));
    uint64_t word = *published;
    while (!__all_sync(kAllLanes, word >> 32 == work.tag)) {
      __nanosleep(20);
      word = *published;
    }
#pragma unroll
    for (int k = 0; k < kHeldRanks; ++k) {
      const float low = __uint_as_float(__shfl_sync(kAllLanes, static_cast<uint32_t>(word), k));
      sums = {sums.x + low * low_bf16(pairs[k]), sums.y + low * high_bf16(pairs[k])};
    }
  }
  return sums;
}

template <bool kPaired>
__device__ __forceinline__ void expand_row(const ByRowArgs& args, const RowWork& work, int block) {
  const LoraProduct& product = args.product;
  const int job = kPaired ? 0 : job_of_block(args.first_block, product.count, block);
  const int col = 2 * ((block - args.first_block[job]) * kRowThreads + thread_index());
  float2 added[2] = {};
#pragma unroll 1
  for (int side = kPaired ? 1 : 0; side >= 0; --side) {
    added[1] = added[0];
    added[0] = expand_pair(args, work, job + side, col);
  }
  const int count = product.operands[job].of(work.expert).outputs - col;
  const Rows sums = product.sums.from_column(product.first_col[job] + col);
  const Rows values = product.sums.from_column(product.first_col[1] + col);
  const Rows output = product.output.rows.from_column(col);
  await_earlier_kernels();
  if (count <= 0) return;
  const int second = count > 1 ? 1 : 0;
  if (!kPaired && sums.float32) {
    // Each element has one writer. An atomic add is used only because it need not wait for the old value.
    atomicAdd(&as<float>(sums.at(work.row, 0)), added[0].x);
    if (count > 1) atomicAdd(&as<float>(sums.at(work.row, 1)), added[0].y);
    return;
  }
  const auto narrow = [&](const Rows& rows, float2 more) {
    const Rows known{rows.data, rows.stride};
    return float2{load(known, work.row, 0) + more.x, load(known, work.row, second) + more.y};
  };
  float2 results = narrow(sums, added[0]);
  if (kPaired) {
    const float2 value = narrow(values, added[1]);
    results = {activate(product.output.gating, results.x, value.x),
               activate(product.output.gating, results.y, value.y)};
  }
  store(kPaired ? output : sums, work.row, 0, results.x);
  if (count > 1) store(kPaired ? output : sums, work.row, 1, results.y);
}

template <bool kPaired>
__global__ void __launch_bounds__(kRowThreads, 4) lora_by_row_kernel(const __grid_constant__ ByRowArgs args) {
  allow_next_kernel();
  warm_arguments(args);
  const LoraProduct& product = args.product;
  if (product.routed() && !args.settled) await_earlier_kernels();
  const int shrink_blocks = product.count * args.rank;
  const int block = static_cast<int>(blockIdx.x);
  const RowWork work(args, static_cast<int>(blockIdx.y));
  if (block < shrink_blocks) {
    if (work.slot == nullptr) return;
    shrink_row(args, work, block);
    prefetch_ahead(product, work.slot, block, shrink_blocks);
  } else if (kPaired ? work.expert >= 0 : work.slot != nullptr) {
    // Rows without an adapter still need a pair's activation.
    expand_row<kPaired>(args, work, block - shrink_blocks);
  } else {
    await_earlier_kernels();
  }
}

}  // namespace

bool add_lora_by_row(Launcher& launcher, const LoraProduct& product, uint64_t* lows, int launch, bool settled) {
  ByRowArgs args{product, product.max_rank(), {}, lows, static_cast<uint32_t>(launch), settled};
  for (int job = 0; job < product.jobs(); ++job) {
    args.first_block[job + 1] =
        args.first_block[job] + divide_up(product.operands[job].factors.outputs, 2 * kRowThreads);
  }
  const int row_blocks = product.count * args.rank + args.first_block[product.jobs()];
  if (int64_t{product.rows} * row_blocks >
      std::min(2 * launcher.limits().multiprocessors + 32, int{kMaxLoraRowBlocks})) {
    return false;
  }
  launcher.launch(product.paired ? lora_by_row_kernel<true> : lora_by_row_kernel<false>,
                  {dim3(row_blocks, product.rows), kRowThreads}, args);
  return true;
}

}  // namespace nibble::cuda
