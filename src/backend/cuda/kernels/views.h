#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "backend/cuda/layout.h"
#include "backend/formulas.h"

// What kernels are told about things in the GPU's memory. Every pointer here is a device address.
namespace nibble::cuda {

struct RotationView {
  const float* matrix = nullptr;  // null is Walsh-Hadamard
  int size = 0;                   // 0 is no rotation
  int before = 0;
  int after = 0;
};

struct TransformView {
  const float* input_factors = nullptr;
  RotationView input;
  RotationView output;
};

// Pointers to what a matrix lacks are null. An expert of another rank has no rows.
struct MatrixView {
  std::byte* units = nullptr;
  float* row_scales = nullptr;
  const float* bias = nullptr;
  const int32_t* column_order = nullptr;
  const float* table = nullptr;
  const TransformView* transforms = nullptr;
  int rows = 0;
  int inputs = 0;
  int cols = 0;
  float global_scale = 1;
  UnitLayout layout;

  constexpr int tiles() const { return divide_up(rows, kTileRows); }
  constexpr int units_per_tile() const { return unit_cols(layout.codes) == 64 ? cols / 64 : cols / 128; }
  constexpr std::byte* unit(int tile, int index) const {
    return units + (int64_t{tile} * units_per_tile() + index) * layout.bytes;
  }
};

// Rows of float32 or bf16 values.
struct Rows {
  std::byte* data = nullptr;
  int stride = 0;  // in elements
  bool float32 = false;

  constexpr int element_bytes() const { return float32 ? 4 : 2; }
  constexpr std::byte* at(int row, int col) const { return data + (int64_t{row} * stride + col) * element_bytes(); }
  constexpr Rows from_column(int col) const { return {at(0, col), stride, float32}; }
};

struct NormView {
  const float* weight = nullptr;
  float epsilon = 0;
  bool enabled = false;
};

// An Activation that takes a value is g * sigmoid(g * (linear + cubic * g^2)) * (u + offset), with g and u held within
// a limit.
struct Gating {
  float linear = 1;
  float cubic = 0;
  float offset = 0;
  float limit = std::numeric_limits<float>::infinity();
};

// The result is gate * sigmoid(exponent) * value. The GPU and the host each have their own sigmoid.
struct GatedTerms {
  float gate;
  float exponent;
  float value;
};

// Comparisons, unlike fminf, let NaN through to where it is reported.
NIBBLE_ANY_DEVICE GatedTerms gated_terms(const Gating& gating, float gate, float value) {
  gate = gate > gating.limit ? gating.limit : gate;
  value = fabsf(value) > gating.limit ? copysignf(gating.limit, value) : value;
  return {gate, gate * (gating.linear + gating.cubic * gate * gate), value + gating.offset};
}

constexpr Gating gating_of(Activation activation) {
  switch (activation) {
    case Activation::gelu_tanh: return {.linear = kGeluSlope, .cubic = kGeluSlope * kGeluCubic};
    case Activation::clamped_swish: return {.linear = kSwishSlope, .offset = 1, .limit = kSwishLimit};
    case Activation::relu: return {.linear = 1e30F};
    default: break;
  }
  return {};
}

}  // namespace nibble::cuda
