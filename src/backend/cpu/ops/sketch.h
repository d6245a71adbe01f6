#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/matrix.h"

// Published checkpoints keep a 16-bit head, which can be half the bytes that a small model reads for each token. To
// find only the best token, it is enough to scan a 4-bit copy and then score the few leading tokens with the head.
namespace nibble::cpu {

// The first token with a row's largest logit, or kNonFiniteLogits if any logit is not finite.
struct BestToken {
  int32_t token = 0;
  float logit = 0;
};

struct Sketch {
  std::unique_ptr<CpuMatrix> matrix;
  std::vector<float> steps;  // for each row, the widest gap between two neighbouring codes' values
  // The sketch takes the place in memory of the head's last rows, which belong to the rarest tokens. Where they lie in
  // a mapped file, they are let go after each use, since one read can bring in megabytes around them.
  std::span<const std::byte> cold_rows;

  void after_reading(const Weights& head, int64_t row) const;
};

// At most.
int64_t sketch_bytes(int64_t vocab, int64_t hidden);

// Nothing where a sketch would not pay.
std::optional<Sketch> make_sketch(const Context& context, const CpuMatrix& head);

BestToken first_largest(const Kernels& kernels, std::span<const float> logits);

// The token and logit that the whole head would give, from the sketch's `estimates`. Nothing if they leave too many
// candidates or any value is not finite.
std::optional<BestToken> rescore(const Kernels& kernels, const CpuMatrix& head, const Sketch& sketch,
                                 const float* input, std::span<const float> estimates, float cap,
                                 int64_t most_candidates);

}  // namespace nibble::cpu
