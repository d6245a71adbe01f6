#pragma once

#include <optional>

#include "backend/cuda/kernels/gemm/products.h"
#include "backend/cuda/kernels/moe/routing.h"
#include "backend/cuda/kernels/rows.h"

namespace nibble::cuda {

// The small passes between two products, in which a row depends on no other. With few rows, a kernel takes longer to
// start and end than to do one. So each is postponed, and those that follow one another in this order share a kernel.
class RowPasses {
 public:
  struct Joined {
    std::optional<SplitSums> splits;
    std::optional<ExpertSum> experts;
    std::optional<Addition> addition;
    std::optional<Staging> staging;
  };

  explicit RowPasses(Launcher& launcher) : launcher_(launcher) {}
  ~RowPasses() { launcher_.postpone(nullptr); }
  RowPasses(const RowPasses&) = delete;
  RowPasses& operator=(const RowPasses&) = delete;

  void add_splits(const SplitSums& splits);
  void sum_experts(const ExpertSum& sum, int rows);
  void add(const Addition& addition, int rows);
  void stage(const Staging& staging);

 private:
  enum class Pass : uint8_t { splits, experts, addition, staging };

  void begin(Pass pass, int rows, bool keeps_to_its_row);
  void launch();

  Launcher& launcher_;
  Joined waiting_;
  int count_ = 0;
  int rows_ = 0;
  Pass last_ = Pass::staging;
  bool joinable_ = false;
};

}  // namespace nibble::cuda
