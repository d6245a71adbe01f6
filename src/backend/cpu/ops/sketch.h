#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/matrix.h"

// Published checkpoints keep a 16-bit head, which can be half the bytes that a small model reads for each token. To
// choose a token, it is enough to scan a 4-bit copy and then score a few tokens with the head.
namespace nibble::cpu {

struct Sketch {
  // Of the rows less their mean, with each column scaled to the same spread. A trained head's rows have so much in
  // common that this halves the error.
  std::unique_ptr<CpuMatrix> matrix;
  std::vector<float> mean;
  std::vector<float> steps;  // for each row, the widest gap between two neighbouring codes' values
  // The sketch takes the place in memory of the head's last rows, which belong to the rarest tokens. Where they lie in
  // a mapped file, they are let go after each use, since one read can bring in megabytes around them.
  std::span<const std::byte> cold_rows;

  void after_reading(const Weights& head, int64_t row) const;
};

// At most.
int64_t sketch_bytes(int64_t vocab, int64_t hidden);

// Nothing where a sketch would not pay. With `evicts`, the head leaves memory as it is read, and has cold rows.
std::optional<Sketch> make_sketch(const Context& context, const CpuMatrix& head, bool evicts);

// One row's logits, of which only the sketch's `estimates` have been computed.
class SketchedLogits {
 public:
  SketchedLogits(const Kernels& kernels, const CpuMatrix& head, const Sketch& sketch, const float* input,
                 const float* estimates, float cap, int64_t most_rescored);

  // Gives each token a value that its logit does not exceed. False if any is not finite.
  bool bound(std::vector<float>& bounds) const;
  // The bits that the whole head would give. False if that makes too many in all, or any is not finite.
  bool rescore(std::span<const int32_t> tokens, float* logits);

 private:
  const Kernels& kernels_;
  const Weights& head_;
  const Sketch& sketch_;
  const float* input_;
  const float* estimates_;
  float cap_;
  int64_t allowance_;
  InputForm form_;
  std::vector<std::byte> prepared_;
};

}  // namespace nibble::cpu
