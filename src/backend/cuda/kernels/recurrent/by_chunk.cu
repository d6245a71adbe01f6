#include "backend/cuda/kernels/recurrent/chunk_layout.h"
#include "backend/cuda/kernels/recurrent/state.cuh"
#include "backend/cuda/kernels/swizzle.cuh"

// Chunked prefill of a recurrent layer. All that does not depend on the state is prepared for every chunk at once. A
// scan then carries each tile of the state through a prompt's chunks, in registers, and a last kernel gates its output.
namespace nibble::cuda {
namespace {

constexpr int kPrepareWarps = 8;
constexpr int kScanWarps = 4;
constexpr int kScanStages = 4;
constexpr int kGateWarps = 8;

struct ChunkArgs {
  Recurrent layer;
  std::byte* chunks = nullptr;
  ChunkLayout layout{layer.math};

  __device__ __forceinline__ int first_chunk(int prompt) const {
    return ChunkLayout::chunks_for(layer.step.sequences[layer.step.decoding + prompt].prompt_rows_before, prompt);
  }
  __device__ __forceinline__ std::byte* keys(int chunk, int key_head) const {
    return chunks + chunk * layout.bytes + key_head * layout.key_bytes;
  }
  __device__ __forceinline__ HeadChunk& head(int chunk, int value_head) const {
    return (&as<HeadChunk>(chunks + chunk * layout.bytes + layout.heads_at))[value_head];
  }
};

// Positions that the step lacks give zeros.
__device__ __forceinline__ void convolve_chunk(const StateSequence& sequence, HeadColumns head, int dim, int start,
                                               float (&results)[kChunkTokens]) {
  constexpr int kBefore = kMaxTaps - 1;
  const SequenceView& view = sequence.view;
  const bool at_edge = start - kBefore < view.first_position || start + kChunkTokens > view.end();
  Channel channel;
  channel.open(sequence, head, dim, at_edge);
  float inputs[kBefore + kChunkTokens];
  if (at_edge) {
#pragma unroll
    for (int i = 0; i < kBefore + kChunkTokens; ++i) {
      inputs[i] = channel.input(sequence, min(start - kBefore + i, view.end() - 1));
    }
  } else {
    const uint16_t* from = &as<uint16_t>(sequence.layer.projected.at(view.row_of(start - kBefore), channel.at.column));
#pragma unroll
    for (int i = 0; i < kBefore + kChunkTokens; ++i) inputs[i] = low_bf16(from[i * sequence.layer.projected.stride]);
  }
#pragma unroll
  for (int token = 0; token < kChunkTokens; ++token) {
    const bool present = !at_edge || (start + token >= view.first_position && start + token < view.end());
    results[token] = present ? channel.convolve(inputs + token) : 0;
  }
}

// Half a warp takes a head, and a lane one column of its two matrices. `pairs` is K K' and then Q K'.
__device__ __forceinline__ void solve_chunk(HeadChunk* chunk, bool delta, StateUpdate update,
                                            const float (&pairs)[2][kChunkTokens][kChunkTokens]) {
  const int own = lane_index() % kChunkTokens;
  const auto of_token = [](float value, int token) { return __shfl_sync(kAllLanes, value, token, kChunkTokens); };
  float running = update.log_decay * kLog2E;
#pragma unroll
  for (int distance = 1; distance < kChunkTokens; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, running, distance, kChunkTokens);
    if (own >= distance) running += earlier;
  }
  // The decays along any path from j to i multiply to D[i, j], so the system is solved without them.
  float column[kChunkTokens];
  float decay = 0;
#pragma unroll
  for (int token = 0; token < kChunkTokens; ++token) {
    float value = token == own ? 1 : 0;
#pragma unroll
    for (int earlier = 0; earlier < token && delta; ++earlier) value -= pairs[0][token][earlier] * column[earlier];
    column[token] = value * of_token(update.strength, token);
    const float gap = of_token(running, token) - running;
    decay = token >= own ? fast_exp2(gap) : 0;
    if (chunk == nullptr) continue;
    chunk->solve[token][own] = to_bf16(column[token] * decay);
    chunk->mix[token][own] = to_bf16(pairs[1][token][own] * decay);
  }
  if (chunk == nullptr) return;
  chunk->from_start[own] = fast_exp2(running);
  chunk->to_end[own] = decay;
}

// A block takes one key head of one chunk, with its value heads.
template <int kKeyDims>
__global__ void __launch_bounds__(kPrepareWarps* kWarpLanes, 3)
    prepare_chunks_kernel(const __grid_constant__ ChunkArgs args) {
  constexpr int kRowsBytes = kChunkTokens * kKeyDims * 2;
  __shared__ __align__(128) std::byte rows[2 * kRowsBytes];
  __shared__ __align__(16) float pairs[2][kChunkTokens][kChunkTokens];
  auto& convolved = as<float[2 * kChunkTokens][kKeyDims]>(dynamic_shared());
  begin_kernel();
  const Recurrent& layer = args.layer;
  const RecurrentMath& math = layer.math;
  const int chunk = static_cast<int>(blockIdx.x);
  const int key_head = static_cast<int>(blockIdx.y);
  const int prompt = layer.step.find_prompt(chunk, [&](int other) { return args.first_chunk(other); });
  const StateSequence sequence{layer, layer.step.decoding + prompt};
  const int start = (sequence.view.first_position / kChunkTokens + chunk - args.first_chunk(prompt)) * kChunkTokens;
  if (start >= sequence.view.end()) return;

  const int ratio = math.ratio();
  const int value_stride = layer.layout.head_tiles * kTileColumns;
#pragma unroll 1
  for (int index = thread_index(); index < 2 * kKeyDims + ratio * value_stride; index += block_threads()) {
    const int part = min(index / kKeyDims, 2);
    const int head = key_head * ratio + (index - 2 * kKeyDims) / value_stride;
    const int dim = part < 2 ? index % kKeyDims : (index - 2 * kKeyDims) % value_stride;
    float results[kChunkTokens] = {};
    if (dim < (part < 2 ? math.key_dim : math.value_dim)) {
      convolve_chunk(sequence, part_columns(math, part, key_head, head), dim, start, results);
    }
    if (part < 2) {
#pragma unroll
      for (int token = 0; token < kChunkTokens; ++token) convolved[part * kChunkTokens + token][dim] = results[token];
      continue;
    }
    auto* values = reinterpret_cast<uint4*>(args.head(chunk, head).values[dim]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto pair = [&](int i) { return pack_bf16(results[8 * half + 2 * i], results[8 * half + 2 * i + 1]); };
      values[half] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
  __syncthreads();

  // A thread takes eight dimensions of a row.
  constexpr int kRowLanes = kKeyDims / 8;
  for (int row = thread_index() / kRowLanes; row < 2 * kChunkTokens; row += block_threads() / kRowLanes) {
    Octet octet = Octet::from_floats(&convolved[row][thread_index() % kRowLanes * 8]);
    float squares = 0;
#pragma unroll
    for (const float value : octet.values) squares += value * value;
#pragma unroll
    for (int distance = kRowLanes / 2; distance > 0; distance /= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    const float factor = unit_factor(math, squares, row >= kChunkTokens);
#pragma unroll
    for (float& value : octet.values) value *= factor;
    const int offset = chunk_offset<kKeyDims>(row, thread_index() % kRowLanes);
    as<uint4>(args.keys(chunk, key_head) + offset) = as<uint4>(rows + offset) = octet.packed();
  }
  __syncthreads();

  if (warp_index() < 2) {
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kKeyDims / kStepCols; ++step) {
      uint32_t a[4];
      uint32_t b[4];
      load_left<kKeyDims>(a, shared_address(rows) + warp_index() * kRowsBytes, step);
      load_right<kKeyDims>(b, shared_address(rows), step);
      mma_square(sums[0], sums[1], a, b);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      pairs[warp_index()][lane_index() / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane_index() % 4 * 2 + i % 2] =
          sums[i / 4][i % 4];
    }
  }
  __syncthreads();
  for (int first = 2 * warp_index(); first < ratio; first += 2 * kPrepareWarps) {
    const int own = first + lane_index() / kChunkTokens;
    const int head = key_head * ratio + min(own, ratio - 1);
    solve_chunk(own < ratio ? &args.head(chunk, head) : nullptr, math.delta(),
                sequence.update(head, start + lane_index() % kChunkTokens), pairs);
  }
}

// The formulas of HeadChunk, transposed. Each [2][4] is the tile's columns by the chunk's tokens, as sums.
template <int kKeyDims>
__device__ __forceinline__ void scan_chunk(StateTile<kKeyDims>& tile, uint32_t keys, const HeadChunk& chunk, int col,
                                           bool delta, float skip, float (&ys)[2][4]) {
  const auto token = [](int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; };
  const auto of_token = [&](const float* values, int i) {
    const float2 pair = *reinterpret_cast<const float2*>(values + token(i - i % 2));
    return i % 2 == 0 ? pair.x : pair.y;
  };
  const auto multiply = [&](float(&sums)[2][4], const uint32_t(&a)[4],
                            const uint16_t(&matrix)[kChunkTokens][kChunkTokens]) {
    const int lane = lane_index();
    uint32_t b[4];
    load_matrices(b, shared_address(&matrix[lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8]));
    mma_square(sums[0], sums[1], a, b);
  };
  float recalled[2][4] = {};
  uint32_t a[4];
  uint32_t b[4];
#pragma unroll
  for (int step = 0; step < kKeyDims / kStepCols; ++step) {
    pack_left(a, tile.values[2 * step], tile.values[2 * step + 1]);
    load_right<kKeyDims>(b, keys, step);
    mma_square(recalled[0], recalled[1], a, b);
    load_right<kKeyDims>(b, keys + kChunkTokens * kKeyDims * 2, step);
    mma_square(ys[0], ys[1], a, b);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t pair = *reinterpret_cast<const uint32_t*>(&chunk.values[col + i / 2 % 2][token(i - i % 2)]);
    const float value = i % 2 == 0 ? low_bf16(pair) : high_bf16(pair);
    const float decay = of_token(chunk.from_start, i);
    recalled[i / 4][i % 4] = delta ? value - decay * recalled[i / 4][i % 4] : value;
    ys[i / 4][i % 4] = decay * ys[i / 4][i % 4] + skip * value;
  }
  float updates[2][4] = {};
  pack_left(a, recalled[0], recalled[1]);
  multiply(updates, a, chunk.solve);
  pack_left(a, updates[0], updates[1]);
  multiply(ys, a, chunk.mix);
#pragma unroll
  for (int i = 0; i < 8; ++i) updates[i / 4][i % 4] *= of_token(chunk.to_end, i);
  pack_left(a, updates[0], updates[1]);
  const float decay = chunk.from_start[kChunkTokens - 1];
#pragma unroll
  for (int step = 0; step < kKeyDims / kStepCols; ++step) {
#pragma unroll
    for (int i = 0; i < 8; ++i) tile.values[2 * step + i / 4][i % 4] *= decay;
    load_right_transposed<kKeyDims>(b, keys, step);
    mma_square(tile.values[2 * step], tile.values[2 * step + 1], a, b);
  }
}

// A block takes some tiles of one value head of one prompt.
template <int kKeyDims>
__global__ void __launch_bounds__(kScanWarps* kWarpLanes, 1) scan_kernel(const __grid_constant__ ChunkArgs args) {
  constexpr int kKeyBytes = 2 * kChunkTokens * kKeyDims * 2;
  constexpr int kHeadBytes = sizeof(HeadChunk);
  constexpr int kStageBytes = kKeyBytes + kHeadBytes;
  constexpr int kLeap = kScanWarps * kWarpLanes * kChunkBytes;
  begin_kernel();
  const Recurrent& layer = args.layer;
  const int head = static_cast<int>(blockIdx.y);
  const int prompt = static_cast<int>(blockIdx.z);
  const StateSequence sequence{layer, layer.step.decoding + prompt};
  const SequenceView& view = sequence.view;
  const int own = static_cast<int>(blockIdx.x) * kScanWarps + warp_index();
  const bool has_tile = own < layer.layout.head_tiles;
  const int tile_index = head * layer.layout.head_tiles + min(own, layer.layout.head_tiles - 1);
  const int first_start = view.first_position / kChunkTokens * kChunkTokens;
  const int chunks = divide_up(view.end() - first_start, kChunkTokens);
  const std::byte* keys = args.keys(args.first_chunk(prompt), head / layer.math.ratio()) + thread_index() * kChunkBytes;
  const std::byte* heads =
      reinterpret_cast<std::byte*>(&args.head(args.first_chunk(prompt), head)) + thread_index() * kChunkBytes;
  const auto fetch = [&](int chunk) {
    const uint32_t to =
        shared_address(dynamic_shared()) + chunk % kScanStages * kStageBytes + thread_index() * kChunkBytes;
    if (chunk < chunks) {
#pragma unroll
      for (int at = 0; at < kKeyBytes; at += kLeap) copy_chunk(to + at, keys + at);
#pragma unroll
      for (int at = 0; at < kHeadBytes; at += kLeap) {
        if (at + kLeap <= kHeadBytes || at + thread_index() * kChunkBytes < kHeadBytes) {
          copy_chunk(to + kKeyBytes + at, heads + at);
        }
      }
    }
    commit_copies();
    keys += args.layout.bytes;
    heads += args.layout.bytes;
  };
#pragma unroll 1
  for (int chunk = 0; chunk < kScanStages - 1; ++chunk) fetch(chunk);

  StateTile<kKeyDims> tile(sequence, tile_index, has_tile);
  const float skip = layer.skips == nullptr ? 0 : layer.skips[head];
  const int col = own * kTileColumns + lane_index() / 4 * 2;
  const uint32_t* output = &as<uint32_t>(layer.output.at(view.first_row, head * layer.math.value_dim + col));
  const unsigned stored_rows = col < layer.math.value_dim ? view.rows : 0;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    await_copies<kScanStages - 2>();
    __syncthreads();
    fetch(chunk + kScanStages - 1);
    if (!has_tile) continue;
    const std::byte* stage = dynamic_shared() + chunk % kScanStages * kStageBytes;
    float ys[2][4] = {};
    scan_chunk(tile, shared_address(stage), as<HeadChunk>(stage + kKeyBytes), col, layer.math.delta(), skip, ys);
    const int start = first_start + chunk * kChunkTokens;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = start - view.first_position + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      store_if(static_cast<unsigned>(row) < stored_rows, output + row * (layer.output.stride / 2),
               pack_bf16(ys[i / 2][i % 2], ys[i / 2][2 + i % 2]));
    }
    if (start + kChunkTokens == view.snapshot_end) tile.save(layer, sequence.block(StateTable::snapshot, tile_index));
  }
  if (has_tile) tile.save(layer, sequence.block(StateTable::after, tile_index));
}

// A block takes one row.
__global__ void __launch_bounds__(kGateWarps* kWarpLanes) gate_kernel(const __grid_constant__ Recurrent layer) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  if (layer.step.sequence_of_row[row] < layer.step.decoding) return;
  for (int head = warp_index(); head < layer.math.value_heads; head += kGateWarps) {
    const int next = min(head + kGateWarps, layer.math.value_heads - 1);
    const int dim = min(lane_index() * 16, layer.math.value_dim - 1);
    warm_line(layer.projected.at(row, z_column(layer.math, next) + dim));
    warm_line(layer.output.at(row, next * layer.math.value_dim + dim));
    HeadOutput output;
    output.read_gates(layer, row, head);
    output.write(layer, row, head, [&](int at) { return load(layer.output, row, head * layer.math.value_dim + at); });
  }
}

template <int kKeyDims>
void launch_chunks(Launcher& launcher, const ChunkArgs& args) {
  const Recurrent& layer = args.layer;
  const StepView& step = layer.step;
  const dim3 chunks(ChunkLayout::chunks_for(step.prompt_rows, step.prompts), layer.math.key_heads);
  launcher.launch(prepare_chunks_kernel<kKeyDims>,
                  {chunks, kPrepareWarps * kWarpLanes, 2 * kChunkTokens * kKeyDims * 4}, args);
  const dim3 tiles(divide_up(layer.layout.head_tiles, kScanWarps), layer.math.value_heads, step.prompts);
  const int stage_bytes = args.layout.key_bytes + int{sizeof(HeadChunk)};
  launcher.launch(scan_kernel<kKeyDims>, {tiles, kScanWarps * kWarpLanes, kScanStages * stage_bytes}, args);
  launcher.launch(gate_kernel, {dim3(step.rows), kGateWarps * kWarpLanes}, layer);
}

}  // namespace

void recur_by_chunk(Launcher& launcher, const Recurrent& recurrent, std::byte* chunks) {
  const ChunkArgs args{recurrent, chunks};
  if (args.layout.key_dims == kMaxStateKeyDim) return launch_chunks<kMaxStateKeyDim>(launcher, args);
  launch_chunks<kMaxStateKeyDim / 2>(launcher, args);
}

}  // namespace nibble::cuda
