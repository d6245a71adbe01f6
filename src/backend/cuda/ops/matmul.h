#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backend/cuda/costs.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels/gemv/chain.h"
#include "backend/cuda/storage.h"
#include "base/function_ref.h"

namespace nibble::cuda {

// Whether two matrices may be side by side in one launch, and whether they may be its gate and value.
bool can_share_launch(const Operand& first, const Operand& second);
bool can_pair(const Operand& gate, const Operand& up);

// Turns products into launches: fuses what agrees, stages the inputs that need it, and picks the kernel.
class Matmul {
 public:
  // All of a product but its matrices. Routed rows that were not grouped are taken one by one.
  struct Task {
    ProductInput input;
    ProductOutput output;
    int rows = 0;
    Routing routing;
  };

  Matmul(Gpu& gpu, Precision precision, const ScratchSizes& sizes);

  // Room for activations, in the type that this precision keeps them in.
  Rows activations(ScratchArea& area, int rows, int width) const;
  const PartialSums& partial_sums() const { return partial_sums_; }

  void side_by_side(const Task& task, std::span<const Operand* const> operands);
  // Without a gate, `up` serves as both.
  void gated(Task task, const Operand* gate, const Operand& up, bool paired);

  // One row's product with an adapter, if it can be a link of a chain.
  bool link_adapted(const Task& task, std::span<const Operand* const> operands, bool paired, const ChainedLora& lora);

  // Its rows may have been written by other means than a launch.
  void begin_step() { last_staged_ = {}; }
  // Runs launches that write the routing anew, and no product's input.
  void route(FunctionRef<void()> launches);
  // Whether the last product waited for its input and its routing before it let the next kernel start.
  bool has_settled_input() const { return input_settled_; }

 private:
  struct LastGemv {
    int64_t launches = 0;  // of any kernel, once it was launched
    const std::byte* input = nullptr;
    const std::byte* output = nullptr;
  };

  // A router, its experts and a shared one have the same input, which is then staged once.
  struct LastStaged {
    int64_t launches = 0;  // up to which nothing has written the input
    const std::byte* input = nullptr;
    const float* norm_weight = nullptr;
    float epsilon = 0;
    int rows = 0;
    int width = 0;

    bool operator==(const LastStaged&) const = default;
  };

  void launch(const Task& task, std::span<const Operand* const> operands, int first_col, bool paired);
  void multiply(Product product, const Operand& operand);
  void launch_gemv(const Product& product);
  bool extend_chain(const ChainLink& link);
  std::span<const std::byte> follow(const Matrices& matrices);
  ProductInput stage(Product product, const Operand& operand, bool quantized);
  void forget_stale_input();
  Rows rotation_rows(int rows, int width);

  Gpu& gpu_;
  Precision precision_;
  ScratchArea staged_;
  ScratchArea rotation_;
  PartialSums partial_sums_;
  bool routing_settled_ = false;
  bool input_settled_ = false;
  LastGemv last_gemv_;
  LastStaged last_staged_;
  std::vector<ChainLink> chain_;  // what the held launch does
  std::span<const std::byte> after_chain_;
  const std::byte* last_weights_ = nullptr;
  const std::byte* weights_before_ = nullptr;
  std::unordered_map<const std::byte*, std::span<const std::byte>> next_weights_;
};

}  // namespace nibble::cuda
