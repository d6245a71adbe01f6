#include "backend/cuda/kernels/moe/choice.cuh"
#include "backend/cuda/kernels/moe/mailbox.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kCopyBlocks = 16;
constexpr int kBatch = 8;  // columns that a thread loads before it stores any

// Past every cache, for what the host changes.
template <class T>
__device__ __forceinline__ T read_anew(const T* address) {
  return *static_cast<const volatile T*>(address);
}

__device__ __forceinline__ uint64_t acquire(const uint64_t& flag) {
  uint64_t value = 0;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(&flag) : "memory");
  return value;
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// By the whole block. Gives what goes with the flag.
__device__ __forceinline__ uint32_t await_host(const uint64_t& flag, uint32_t question) {
  constexpr int64_t kMaxNanoseconds = 300'000'000'000;  // a slow CPU may have all of a prompt's rows to compute
  __shared__ uint32_t value;
  if (thread_index() == 0) {
    const uint64_t start = nanoseconds();
    uint64_t seen = acquire(flag);
    for (; seen >> 32 != question; seen = acquire(flag)) {
      if (static_cast<int64_t>(nanoseconds() - start) > kMaxNanoseconds) __trap();
    }
    value = static_cast<uint32_t>(seen);
  }
  __syncthreads();
  return value;
}

__device__ __forceinline__ MatrixMove read_move(const MatrixMove* move) {
  MatrixMove own;
  asm volatile("ld.volatile.v2.u64 {%0, %1}, [%4]; ld.volatile.v2.u64 {%2, %3}, [%4 + 16];"
               : "=l"(own.from), "=l"(own.to), "=l"(own.view), "=l"(own.bytes)
               : "l"(move)
               : "memory");
  return own;
}

// Any row scales lie after the units.
__device__ __forceinline__ void follow(const MatrixMove& move) {
  MatrixView& view = *move.view;
  view.units = move.to;
  if (view.row_scales != nullptr) view.row_scales = &as<float>(view.unit(view.tiles(), 0));
}

// By all but the first warp. Each finds the norm for itself, so that none waits for the one that chooses.
__device__ __forceinline__ void send_input(const Question& question, int token) {
  const ProductInput& input = question.input;
  const int width = question.width;
  float squares = 0;
#pragma unroll 8
  for (int col = 8 * lane_index(); col < width; col += 8 * kWarpLanes) {
    const Octet octet = Octet::from_floats(input.rows.at(token, col));
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += col + i < width ? octet.values[i] * octet.values[i] : 0;
  }
  const float factor = norm_factor(input.norm, warp_sum(squares), width);
  const float* values = &as<float>(input.rows.at(token, 0));
  float* to = question.mailbox.inputs + int64_t{token} * width;
  for (int first = thread_index() - kWarpLanes; first < width; first += kBatch * kThreads) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int col = min(first + i * kThreads, width - 1);
      batch[i] = values[col] * norm_weight(input.norm, col);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < width) to[first + i * kThreads] = batch[i] * factor;
    }
  }
}

// By one block, which passes the moves on. Reads of one line of host memory go one at a time, a microsecond each.
__device__ __forceinline__ void take_answer(const Question& question, uint32_t number) {
  const Mailbox& mailbox = question.mailbox;
  const auto count = static_cast<int>(await_host(mailbox.flags->answered, number));
  if (thread_index() == 0) *mailbox.state = {.questions = number, .moves = count};
  for (int index = thread_index(); index < count; index += block_threads()) {
    const MatrixMove move = read_move(question.moves + index);
    mailbox.moves[index] = move;
    follow(move);
  }
  // From the last thread down, as the first ones read the moves.
  const ExpertChoice& choice = question.choice;
  for (int row = block_threads() - 1 - thread_index(); row < choice.token_count * choice.choices;
       row += block_threads()) {
    choice.expert_of_row[row] = read_anew(mailbox.expert_of_row + row);
  }
}

// A block takes a token, and the last one asks.
template <int kLaneExperts>
__global__ void __launch_bounds__(kWarpLanes + kThreads) ask_kernel(const __grid_constant__ Question question) {
  const ExpertChoice& choice = question.choice;
  const Mailbox& mailbox = question.mailbox;
  const int token = static_cast<int>(blockIdx.x);
  const bool padding = token >= *choice.live_rows;
  warm_arguments(question);
  prefetch_router(choice);
  if (token == 0) prefetch_array(question.input.norm.weight, question.width * 4);
  begin_kernel();
  const uint32_t number = __ldcg(&mailbox.state->questions) + 1;
  if (warp_index() != 0) {
    send_input(question, token);
  } else if (const Chosen chosen = write_choices<kLaneExperts>(choice, token, padding); lane_index() < choice.choices) {
    mailbox.expert_of_row[token * choice.choices + lane_index()] = chosen.expert;
    mailbox.weight_of_row[token * choice.choices + lane_index()] = chosen.weight;
  }
  if (choice.token_count > 1) {
    __threadfence_system();
    if (!is_last_block(&mailbox.state->blocks, choice.token_count)) return;
  }
  __syncthreads();
  if (thread_index() == 0) {
    __threadfence_system();
    *static_cast<volatile uint64_t*>(&mailbox.flags->asked) =
        uint64_t{number} << 32 | question.layer << kMailTokenBits | choice.token_count;
  }
  take_answer(question, number);
}

// The warps take pieces in turn, from one matrix on into the next, so that all end together. Gives the warp's next one.
__device__ __forceinline__ int copy_pieces(const MatrixMove move, int piece) {
  constexpr int kLaneChunks = 4;
  constexpr int kPieceChunks = kLaneChunks * kWarpLanes;
  const auto* from = reinterpret_cast<const uint4*>(move.from);
  auto* to = reinterpret_cast<uint4*>(move.to);
  const auto chunks = static_cast<int>(move.bytes / kChunkBytes);
  const int pieces = divide_up(chunks, kPieceChunks);
  for (; piece < pieces; piece += static_cast<int>(gridDim.x) * block_warps()) {
    const int first = piece * kPieceChunks + lane_index();
    uint4 batch[kLaneChunks];
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      batch[i] = first + i * kWarpLanes < chunks ? __ldcg(from + first + i * kWarpLanes) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      if (first + i * kWarpLanes < chunks) to[first + i * kWarpLanes] = batch[i];
    }
  }
  return piece - pieces;
}

__global__ void __launch_bounds__(kThreads) upload_kernel(const __grid_constant__ Mailbox mailbox) {
  warm_arguments(mailbox);
  await_earlier_kernels();
  allow_next_kernel();  // no sooner, as add_sums_kernel reads the question's number without waiting
  const int count = mailbox.state->moves;
  int piece = static_cast<int>(blockIdx.x) * block_warps() + warp_index();
  for (int index = 0; index < count; ++index) piece = copy_pieces(mailbox.moves[index], piece);
}

// A block takes a token. It fetches the first sums while the GPU's own experts may still run.
__global__ void __launch_bounds__(kThreads) add_sums_kernel(const __grid_constant__ Question question) {
  allow_next_kernel();
  warm_arguments(question);
  const uint32_t number = __ldcg(&question.mailbox.state->questions);
  if (await_host(question.mailbox.flags->summed, number) == 0) return await_earlier_kernels();
  const int token = static_cast<int>(blockIdx.x);
  const float* sums = question.mailbox.sums + int64_t{token} * question.width;
  float* output = &as<float>(question.output.rows.at(token, 0));
  for (int first = 0; first < question.width; first += kBatch * kThreads) {
    const int col = first + thread_index();
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = col + i * kThreads < question.width ? read_anew(sums + col + i * kThreads) : 0;
    }
    if (first == 0) await_earlier_kernels();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (col + i * kThreads < question.width) add_to(output + col + i * kThreads, batch[i]);
    }
  }
}

struct MoveList {
  const MatrixMove* moves;
  int count;
};

__global__ void __launch_bounds__(kThreads) follow_kernel(const __grid_constant__ MoveList list) {
  begin_kernel();
  const int index = static_cast<int>(blockIdx.x) * kThreads + thread_index();
  if (index < list.count) follow(read_move(list.moves + index));
}

}  // namespace

void ask_host(Launcher& launcher, const Question& question) {
  const auto ask = with_lane_experts(question.choice.router, []<class N>(N) { return &ask_kernel<N::value>; });
  launcher.launch(ask, {dim3(question.choice.token_count), kWarpLanes + kThreads}, question);
  launcher.launch(upload_kernel, {dim3(kCopyBlocks), kThreads}, question.mailbox);
}

void add_host_sums(Launcher& launcher, const Question& question) {
  launcher.launch(add_sums_kernel, {dim3(question.choice.token_count), kThreads}, question);
}

void follow_moves(Launcher& launcher, std::span<const MatrixMove> moves) {
  const auto count = static_cast<int>(moves.size());
  launcher.launch(follow_kernel, {dim3(divide_up(count, kThreads)), kThreads}, MoveList{moves.data(), count});
}

}  // namespace nibble::cuda
