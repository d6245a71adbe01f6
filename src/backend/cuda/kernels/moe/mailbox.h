#pragma once

#include "backend/cuda/kernels/moe/routing.h"

// How the GPU asks the host about a layer whose experts are in host memory, without leaving its graph.
namespace nibble::cuda {

// One matrix of an expert that has been given a place on the GPU.
struct alignas(16) MatrixMove {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  MatrixView* view = nullptr;  // which is to follow it
  int64_t bytes = 0;
};

// Each holds the number of the latest question, above 32 bits that go with it.
struct MailFlags {
  alignas(128) uint64_t asked = 0;     // with the layer, above 20 bits for the tokens
  alignas(128) uint64_t answered = 0;  // with the number of moves
  alignas(128) uint64_t summed = 0;    // with whether there are sums
};
inline constexpr int kMailTokenBits = 20;

struct MailState {
  uint32_t questions = 0;
  uint32_t blocks = 0;  // that have sent their part of the next
  int moves = 0;
};

struct Mailbox {
  MailFlags* flags = nullptr;
  int32_t* expert_of_row = nullptr;  // the answer has made it negative where the CPU takes the row
  float* weight_of_row = nullptr;
  float* inputs = nullptr;  // [token, width], normalized
  float* sums = nullptr;    // likewise
  // Only these are on the GPU.
  MailState* state = nullptr;
  MatrixMove* moves = nullptr;  // of the latest answer
};

struct Question {
  Mailbox mailbox;
  ExpertChoice choice;
  ProductInput input;
  ProductOutput output;
  int width = 0;
  int layer = 0;
  const MatrixMove* moves = nullptr;
};

// Makes the choices, and sends them with the inputs. Then waits for the answer, makes its moves, and drops the rows
// that the CPU takes.
void ask_host(Launcher& launcher, const Question& question);
// Waits for the CPU's sums, and adds them to the output.
void add_host_sums(Launcher& launcher, const Question& question);
// For matrices that have been copied already.
void follow_moves(Launcher& launcher, std::span<const MatrixMove> moves);

}  // namespace nibble::cuda
