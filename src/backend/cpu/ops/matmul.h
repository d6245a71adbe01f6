#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/matrix.h"

namespace nibble::cpu {

// Callers bring at most this many rows at once, which bounds the scratch memory.
inline constexpr int kMaxRows = 512;

// Row i is norm(data[picks[i]]) * factors[i].
struct InputRows {
  const float* data = nullptr;
  int64_t stride = 0;
  int count = 0;
  std::optional<Norm> norm;
  const int32_t* picks = nullptr;  // or row i itself
  const float* factors = nullptr;  // or none
};

// output (+)= matrix x, or activation(matrix x) * (up x). The two may be one matrix.
struct Product {
  InputRows input;
  const CpuMatrix* matrix = nullptr;
  const CpuMatrix* up = nullptr;
  Activation activation = Activation::silu;
  float* output = nullptr;
  int64_t stride = 0;
  bool accumulate = false;

  static Product gated(const InputRows& input, const CpuMatrix* gate, const CpuMatrix* up, Activation activation,
                       float* output, int64_t stride) {
    return {input, gate == nullptr ? up : gate, up, activation, output, stride};
  }
};

// Runs a batch of independent products as two parallel jobs: one prepares the inputs and one multiplies.
class Matmul {
 public:
  explicit Matmul(const Context& context);

  void run(std::span<const Product> products);

  static int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits);

 private:
  // Input rows in the form that a matrix wants. Siblings that want the same form share one.
  struct Operand {
    const InputRows* input = nullptr;
    const CpuMatrix* matrix = nullptr;
    InputForm form;
    int64_t offset = 0;  // in operand_memory_
    int64_t first_task = 0;
  };

  struct Job {
    const Product* product = nullptr;
    size_t operand = 0;
    size_t up_operand = 0;
    int64_t slab_sets = 0;  // a task takes one, through so many rows
    int task_rows = 0;
    int64_t first_task = 0;
  };

  // A matrix as one task multiplies by it.
  struct Factor {
    const CpuMatrix& matrix;
    const Operand& operand;
    Weights weights;  // its own, or its slab rounded for int16 inputs
  };

  void run_rotated(const Product& product);
  void add_job(const Product& product);
  size_t find_operand(const InputRows& input, const CpuMatrix& matrix);
  void run_jobs();
  void prepare_tile(const Operand& operand, int first, Memory& scratch) const;
  int64_t deal_tasks();
  void run_task(const Job& job, int64_t task, Memory& scratch) const;
  Factor factor_of(const CpuMatrix& matrix, const Operand& operand, const SlabSet& slabs, std::byte* room) const;
  void multiply(const Factor& factor, const SlabSet& slabs, int first, int count, float* results) const;
  void emit(const Product& product, const float* values, const float* ups, int64_t count, float* output) const;

  const Context& context_;
  std::vector<Operand> operands_;
  std::vector<Job> jobs_;
  int64_t operand_bytes_ = 0;
  int64_t prepare_tasks_ = 0;
  Memory operand_memory_;
  Memory unrotated_;
  std::vector<Memory> row_scratch_;  // for each thread
};

}  // namespace nibble::cpu
