#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/moe/mailbox.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kCopyBlocks = 32;

// Past every cache, for what the host changes.
template <class T>
__device__ __forceinline__ T read_anew(const T* address) {
  return *static_cast<const volatile T*>(address);
}

// By the whole block. Gives what goes with the flag.
__device__ __forceinline__ uint32_t await_host(const Mailbox& mailbox, const uint64_t& flag) {
  constexpr int kMaxPolls = 1 << 28;  // some minutes, which a long step on a slow CPU may need
  __shared__ uint32_t value;
  if (thread_index() == 0) {
    const uint32_t question = __ldcg(mailbox.counters);
    uint64_t seen = read_anew(&flag);
    for (int polls = 0; seen >> 32 != question; seen = read_anew(&flag)) {
      if (++polls == kMaxPolls) __trap();
    }
    __threadfence_system();
    value = static_cast<uint32_t>(seen);
  }
  __syncthreads();
  return value;
}

__device__ __forceinline__ MatrixMove read_move(const MatrixMove* move) {
  return {read_anew(&move->from), read_anew(&move->to), read_anew(&move->view), read_anew(&move->bytes)};
}

// Any row scales lie after the units.
__device__ __forceinline__ void follow(const MatrixMove& move) {
  MatrixView& view = *move.view;
  view.units = move.to;
  if (view.row_scales != nullptr) view.row_scales = &as<float>(view.unit(view.tiles(), 0));
}

// A block takes a token.
__global__ void __launch_bounds__(kThreads) ask_kernel(const __grid_constant__ Question question) {
  begin_kernel();
  const auto& [mailbox, choice, input, output, width, layer, moves] = question;
  const int token = static_cast<int>(blockIdx.x);
  if (thread_index() < choice.choices) {
    const int row = token * choice.choices + thread_index();
    mailbox.expert_of_row[row] = choice.expert_of_row[row];
    mailbox.weight_of_row[row] = choice.weight_of_row[row];
  }
  const float* values = &as<float>(input.rows.at(token, 0));
  float squares = 0;
#pragma unroll 8
  for (int col = thread_index(); col < width; col += kThreads) squares += values[col] * values[col];
  const float factor = norm_factor(input.norm, block_sum(squares), width);
#pragma unroll 8
  for (int col = thread_index(); col < width; col += kThreads) {
    mailbox.inputs[int64_t{token} * width + col] = values[col] * factor * norm_weight(input.norm, col);
  }
  __threadfence_system();
  if (!is_last_block(mailbox.counters + 1, choice.token_count) || thread_index() != 0) return;
  if (choice.token_count > 1) __threadfence_system();
  const uint64_t number = ++*mailbox.counters;
  *static_cast<volatile uint64_t*>(&mailbox.flags->asked) = number << 32 | layer << kMailTokenBits | choice.token_count;
}

__global__ void __launch_bounds__(kThreads) take_answer_kernel(const __grid_constant__ Question question) {
  constexpr int kBatch = 4;
  __shared__ ulonglong2 room[2 * kThreads];
  auto* moves = reinterpret_cast<MatrixMove*>(room);
  begin_kernel();
  const ExpertChoice& choice = question.choice;
  const auto count = static_cast<int>(await_host(question.mailbox, question.mailbox.flags->answered));
  const int place = static_cast<int>(blockIdx.x) * kThreads + thread_index();
  constexpr int kStride = kCopyBlocks * kThreads;
  for (int first = 0; first < count; first += kThreads) {
    __syncthreads();
    if (first + thread_index() < count) {
      moves[thread_index()] = read_move(question.moves + first + thread_index());
      if (blockIdx.x == 0) follow(moves[thread_index()]);
    }
    __syncthreads();
    for (int index = 0; index < min(count - first, kThreads); ++index) {
      const auto* from = reinterpret_cast<const uint4*>(moves[index].from);
      auto* to = reinterpret_cast<uint4*>(moves[index].to);
      const auto chunks = static_cast<int>(moves[index].bytes / kChunkBytes);
      for (int at = place; at < chunks; at += kBatch * kStride) {
        uint4 batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          batch[i] = at + i * kStride < chunks ? from[at + i * kStride] : uint4{};
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (at + i * kStride < chunks) to[at + i * kStride] = batch[i];
        }
      }
    }
  }
  // The last threads have the least to copy.
  for (int row = kStride - 1 - place; row < choice.token_count * choice.choices; row += kStride) {
    choice.expert_of_row[row] = read_anew(question.mailbox.expert_of_row + row);
  }
}

// A block takes a token.
__global__ void __launch_bounds__(kThreads) add_sums_kernel(const __grid_constant__ Question question) {
  begin_kernel();
  if (await_host(question.mailbox, question.mailbox.flags->summed) == 0) return;
  const int token = static_cast<int>(blockIdx.x);
  const float* sums = question.mailbox.sums + int64_t{token} * question.width;
  float* output = &as<float>(question.output.rows.at(token, 0));
  constexpr int kBatch = 8;
  for (int first = thread_index(); first < question.width; first += kBatch * kThreads) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = first + i * kThreads < question.width ? read_anew(sums + first + i * kThreads) : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads < question.width) add_to(output + first + i * kThreads, batch[i]);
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
  launcher.launch(ask_kernel, {dim3(question.choice.token_count), kThreads}, question);
  launcher.launch(take_answer_kernel, {dim3(kCopyBlocks), kThreads}, question);
}

void add_host_sums(Launcher& launcher, const Question& question) {
  launcher.launch(add_sums_kernel, {dim3(question.choice.token_count), kThreads}, question);
}

void follow_moves(Launcher& launcher, std::span<const MatrixMove> moves) {
  const auto count = static_cast<int>(moves.size());
  launcher.launch(follow_kernel, {dim3(divide_up(count, kThreads)), kThreads}, MoveList{moves.data(), count});
}

}  // namespace nibble::cuda
