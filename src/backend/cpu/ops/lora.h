#pragma once

#include <span>
#include <vector>

#include "backend/cpu/ops/matmul.h"

namespace nibble::cpu {

// A Product, with what its adapters need to know.
struct AdaptedProduct {
  Product product;
  MatrixRef matrix = kAbsent;
  MatrixRef up = kAbsent;
  // Each row's token in the step, or else the first of a run of them.
  const int32_t* tokens = nullptr;
  int first_token = 0;
};

// Runs products, and adds to each row what its own LoRA adapter gives.
class Lora {
 public:
  Lora(const Context& context, Matmul& matmul) : context_(context), matmul_(matmul) {}

  void reserve(const AdapterLayout& layout);
  void load(int slot, std::span<const std::byte> bytes);
  void begin_step(const Step& step) { slot_of_token_ = step.adapter_of_rows(); }

  void run(std::span<const AdaptedProduct> products);

 private:
  // One row's share of one matrix.
  struct Term {
    const InputRows* input = nullptr;
    int row = 0;
    const LoraFactors* factors = nullptr;
    const std::byte* slot = nullptr;
    float* results = nullptr;
  };

  bool adapts(const AdaptedProduct& one) const {
    return !slot_of_token_.empty() && (layout_.adapts(one.matrix) || layout_.adapts(one.up));
  }
  void add_terms(const AdaptedProduct& whole, const Product& part, MatrixRef matrix);
  void run_terms();
  FactorRows rows_of(const Term& term, int64_t offset, int64_t stride, int rank, int64_t width) const;

  const Context& context_;
  Matmul& matmul_;
  AdapterLayout layout_;
  std::vector<Memory> slots_;
  std::vector<int32_t> slot_of_token_;  // empty in a step without adapters
  std::vector<Product> products_;
  std::vector<Term> terms_;
  Memory unactivated_;
  Memory lows_;
  std::vector<Memory> row_scratch_{static_cast<size_t>(context_.pool.size())};
};

}  // namespace nibble::cpu
