#pragma once

#include <optional>
#include <span>
#include <unordered_map>

#include "backend/cuda/kernels/lora/chained.h"
#include "backend/cuda/kernels/lora/lora.h"
#include "backend/cuda/ops/matmul.h"

namespace nibble::cuda {

// Runs products as Matmul does, and adds to each row what its own LoRA adapter gives. A step without adapters has just
// Matmul's launches.
class Lora {
 public:
  Lora(Gpu& gpu, Precision precision, Matmul& matmul) : gpu_(gpu), precision_(precision), matmul_(matmul) {}

  // `most_rows` counts each choice of an expert.
  void reserve(const AdapterLayout& layout, const Storage& storage, const Costs& costs, int tokens, int most_rows);
  // After that, for each matrix of each MoeOp.
  void add_experts(const Operand& all, const MoeOp& op, MatrixRef Expert::* which);
  void load(int slot, std::span<const std::byte> bytes);

  void begin_step(const LoraStep& step, int rows);
  bool adapts(const Operand* operand) const;

  void side_by_side(const Matmul::Task& task, std::span<const Operand* const> operands);
  void gated(const Matmul::Task& task, const Operand* gate, const Operand& up, bool paired);

 private:
  bool link(const Matmul::Task& task, std::span<const Operand* const> operands, bool paired);
  LoraProduct product_of(const Matmul::Task& task) const;
  void launch(const LoraProduct& product, bool settled);

  Gpu& gpu_;
  Precision precision_;
  Matmul& matmul_;
  AdapterLayout layout_;
  std::unordered_map<const Operand*, LoraOperand> operands_;
  std::byte* slots_ = nullptr;
  uint32_t* counters_ = nullptr;
  std::span<uint32_t> chained_lows_;
  std::span<uint32_t> unused_lows_;  // of those, in this step
  std::optional<ScratchArea> unactivated_;
  std::optional<ScratchArea> lows_;
  LoraStep step_;
  int step_rows_ = 0;
};

}  // namespace nibble::cuda
