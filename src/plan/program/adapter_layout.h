#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "plan/program/program.h"

// Where LoRA adapters lie on a device. A matrix's product gains B (A x), with x as it is before any transform or
// rounding, and the sum comes before any activation.
//
// Every adapter has a slot of the same layout, so that a recorded step serves them all. What one lacks is zeros.
namespace nibble {

inline constexpr int kMaxLoraRank = 512;

// One matrix's part of a slot: A [rank, a_stride], and then B, scaled and transposed, [rank, b_stride].
struct LoraFactors {
  static constexpr int kColumnMultiple = 32;

  int rank = 0;  // 0 if no adapter changes the matrix
  int inputs = 0;
  int outputs = 0;
  int64_t a_offset = 0;  // in elements

  constexpr int64_t a_stride() const { return round_up(inputs, kColumnMultiple); }
  constexpr int64_t b_stride() const { return round_up(outputs, kColumnMultiple); }
  constexpr int64_t b_offset() const { return a_offset + rank * a_stride(); }
  constexpr int64_t end() const { return b_offset() + rank * b_stride(); }
};

struct AdapterLayout {
  int slots = 0;
  CodeKind codes = CodeKind::f32;    // or bf16
  std::vector<LoraFactors> factors;  // by MatrixRef
  int64_t slot_bytes = 0;
  int max_rank = 0;
  // The most that an op needs for one token: gates and values before their activation, and the results of A.
  int gated_width = 0;
  int low_width = 0;

  AdapterLayout() = default;
  // Gives the factors their offsets.
  AdapterLayout(const Program& program, std::vector<LoraFactors> sized, int slot_count, CodeKind kind);

  int element_bytes() const { return code_bits(codes) / 8; }
  bool adapts(MatrixRef matrix) const { return matrix != kAbsent && slots != 0 && factors[matrix].rank != 0; }
  // Whether it adapts that matrix of any expert.
  bool adapts(const MoeOp& op, MatrixRef Expert::* which) const;
  std::array<BufferShape, 2> scratch() const { return {{{gated_width, false}, {low_width, true}}}; }
};

// Where a row of gates and values has its values.
constexpr int first_value_column(int64_t width) { return static_cast<int>(round_up(width, 8)); }

}  // namespace nibble
