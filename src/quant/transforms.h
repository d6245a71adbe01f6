#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace nibble {

// Cuts a vector into runs of `size` and turns each run v, as a row, into v M.
struct Rotation {
  int size = 0;  // 0 is no rotation
  // M, row-major and already normalized; many matrices share one. Null is the Walsh-Hadamard matrix over sqrt(size).
  std::shared_ptr<const std::vector<float>> matrix;
  // Where a cut between ranks falls inside a run, a matrix spans whole runs while its buffer holds only its own
  // part: `before` leading and `after` trailing positions are zeros in an input, and are dropped from an output.
  int64_t before = 0;
  int64_t after = 0;

  explicit operator bool() const { return size != 0; }
};

// What a checkpoint asks for around a product: y = output(W input(x * input_factors) + bias). Rarely anything.
struct Transforms {
  std::vector<float> input_factors;  // empty, or one for each element of x
  Rotation input;
  Rotation output;

  bool changes_input() const { return !input_factors.empty() || input; }
};

// The plain definition, in place on whole runs. It leaves `before` and `after` to the caller.
void rotate(const Rotation& rotation, std::span<float> values);

}  // namespace nibble
