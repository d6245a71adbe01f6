#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/kernels/attention/attention.h"
#include "backend/cuda/kernels/views.h"

namespace nibble::cuda {

// A matrix, or the same matrix of every expert.
struct Operand {
  MatrixView view;  // for experts, only their largest sizes and layout
  const MatrixView* by_expert = nullptr;
  bool mixed_layouts = false;
  bool mixed_widths = false;
  bool has_column_order = false;
  bool changes_input = false;
  bool rotates_output = false;
  bool may_quantize_input = false;
  int output_width = 0;
};

// A matrix in host memory, as the CPU reads it.
struct HostMatrix {
  MatrixView view;
  int64_t bytes = 0;
  std::vector<float> bias;
  std::vector<int32_t> column_order;
  std::vector<float> table;
};

struct GpuMatrix final : Matrix, Operand {
  std::unique_ptr<HostMatrix> host;  // if its units are there
};

// The memory behind a program's references.
struct Storage {
  std::vector<const GpuMatrix*> matrices;
  std::vector<const float*> vectors;
  std::vector<Rows> buffers;
  std::vector<CacheView> caches;
  std::byte* pool = nullptr;
  PoolShape pool_shape;
  int first_state_table = 0;

  const float* values(VectorRef ref) const { return ref == kAbsent ? nullptr : vectors[ref]; }

  NormView norm(const std::optional<Norm>& norm) const {
    return norm ? NormView{values(norm->weight), norm->epsilon, true} : NormView{};
  }
};

}  // namespace nibble::cuda
