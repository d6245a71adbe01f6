#pragma once

#include <optional>

#include "backend/cuda/kernels/attention/attention.h"
#include "backend/cuda/kernels/views.h"
#include "backend/ops.h"

// The real types of the backend's resources.
namespace nibble::cuda {

// A matrix, or the same matrix of every expert.
struct Operand {
  MatrixView view;  // for experts, only their largest sizes and layout
  const MatrixView* by_expert = nullptr;
  bool mixed_layouts = false;
  bool has_column_order = false;
  bool changes_input = false;
  bool rotates_output = false;
  int output_width = 0;
};

struct GpuMatrix final : Matrix, Operand {};

struct GpuVector final : Vector {
  const float* values = nullptr;
};

struct GpuExpertSet final : ExpertSet {
  Operand gate;
  Operand up;
  Operand down;
  bool pairs = true;  // every gate can share a launch with its up
  bool some_absent = false;
};

struct GpuCache final : KvCache {
  CacheView view;
};

struct GpuBuffer final : Buffer {
  Rows rows;
};

inline const GpuMatrix& on_gpu(const Matrix* matrix) { return *static_cast<const GpuMatrix*>(matrix); }
inline const Rows& rows_of(const Buffer* buffer) { return static_cast<const GpuBuffer*>(buffer)->rows; }

inline const float* values_of(const Vector* vector) {
  return vector == nullptr ? nullptr : static_cast<const GpuVector*>(vector)->values;
}

inline NormView view_of(const std::optional<Norm>& norm) {
  return norm ? NormView{values_of(norm->weight), norm->epsilon, true} : NormView{};
}

}  // namespace nibble::cuda
