#pragma once

#include <span>

#include "backend/vulkan/device/commands.h"
#include "backend/vulkan/ops/matrix_set.h"

namespace nibble::vulkan {

// The choices of experts, each of which is a row of a product.
struct Routing {
  Address experts = 0;
  // For the GEMM, if there are any blocks.
  Address sorted = 0;
  Address blocks = 0;
  int max_blocks = 0;
  int block_rows = 0;
};

struct Product {
  Rows input;
  HeadNorm norm{};
  Rows output;
  int rows = 0;
  bool accumulate = false;
  int activation = kNoActivation;
  Address row_map = 0;
  const Routing* routing = nullptr;
  int divisor = 1;      // so many choices share a row of the input
  Address factors = 0;  // of each choice's input
  // With `beside`, the op before may still run if this takes no scratch memory.
  Order order = Order::after;
};

// Chooses and records the shaders of a product.
class Matmul {
 public:
  Matmul(Gpu& gpu, Precision precision, const ScratchSizes& sizes);

  void project(Commands& commands, std::span<const MatrixSet> sets, const Product& product) const;
  void gate(Commands& commands, const GatedSets& sets, const Product& product) const;

  // Whether it runs without scratch memory, so that another such may run beside it.
  bool is_direct(const MatrixSet& set, int rows) const;
  // The choices that a product of experts can take at once.
  int most_choices(const MatrixSet& set, int divisor) const;
  // The rows of an ExpertBlock, or 0 if the choices are better taken one by one.
  int block_rows(int choices, int experts) const;

  const Place& partial_sums() const { return partial_sums_; }

 private:
  struct Tiling;

  bool uses_gemm(const Product& product) const;
  Tiling choose_tiling(int rows) const;
  int wave_rows(const MatrixSet& set, const Product& product) const;
  void run_in_waves(Commands& commands, const MatrixSet& set, const MatrixSet* ups, const Product& product) const;
  void multiply(Commands& commands, const MatrixSet& set, const Product& product, bool may_split) const;
  void multiply_apart(Commands& commands, const MatrixSet& set, const MatrixSet* ups, const Product& product) const;
  void stage(Commands& commands, const MatrixSet& set, const Product& product, ProductArgs& args) const;
  void run_gemv(Commands& commands, const MatrixSet& set, const Product& product, ProductArgs args) const;
  void run_gemm(Commands& commands, const MatrixSet& set, const Product& product, ProductArgs args,
                bool may_split) const;
  void combine(Commands& commands, const Product& product, CombineArgs args) const;

  Gpu& gpu_;
  const DeviceTraits& traits_ = gpu_.traits();
  bool fast_;
  ScratchSizes sizes_;
  Place staged_;
  Place row_scales_;
  Place partial_sums_;
};

}  // namespace nibble::vulkan
