#pragma once

#include <cstdint>

#include "backend/cuda/layout.h"
#include "plan/program/program.h"

namespace nibble::cuda {

// Prompts are cut at multiples of this, where snapshots are taken too.
inline constexpr int kChunkTokens = kPageTokens;

// What the scan needs of a value head for one chunk. With G the running sum of the log decays, and
// D[i, j] = exp(G[i] - G[j]) for j <= i:
//   U = solve (V - exp(G) K S), where Mamba has only V
//   Y = exp(G) Q S + mix U
//   S = exp(G[last]) S + K' (D[last] U)
struct HeadChunk {
  uint16_t values[kMaxStateValueDim][kChunkTokens];  // in bf16, like the next two
  uint16_t solve[kChunkTokens][kChunkTokens];
  uint16_t mix[kChunkTokens][kChunkTokens];  // Q K' * D
  float from_start[kChunkTokens];            // exp(G)
  float to_end[kChunkTokens];                // D[last]
};

// A chunk's scratch has, for each key head, the rows of K and Q in bf16, and then a HeadChunk for each value head.
struct ChunkLayout {
  int key_dims;  // which kernels are compiled for
  int key_bytes;
  int heads_at;
  int64_t bytes;

  constexpr explicit ChunkLayout(const RecurrentMath& math)
      : key_dims(math.key_dim <= kMaxStateKeyDim / 2 ? kMaxStateKeyDim / 2 : kMaxStateKeyDim),
        key_bytes(2 * kChunkTokens * key_dims * 2),
        heads_at(math.key_heads * key_bytes),
        bytes(heads_at + math.value_heads * int64_t{sizeof(HeadChunk)}) {}

  // A prompt may begin and end inside a chunk.
  static constexpr int chunks_for(int rows, int prompts) { return rows / kChunkTokens + 2 * prompts; }
};

}  // namespace nibble::cuda
