#pragma once

#include <map>

#include "backend/vulkan/ops/lora.h"
#include "base/function_ref.h"

namespace nibble::vulkan {

// Routes on the GPU. With few tokens each choice is a GEMV, and with many they are grouped by expert for the GEMM.
class Moe {
 public:
  Moe(Gpu& gpu, const Program& program, const Storage& storage, const Matmul& matmul, Lora& lora,
      const ScratchSizes& sizes);

  // Once the Lora has its layout.
  void add_adapters();
  // `beside` may record what leaves scratch memory alone. The input has been read by then, and the output is added to
  // later.
  void run(Commands& commands, const MoeOp& op, int rows, FunctionRef<void()> beside) const;

 private:
  struct Layer {
    GatedSets first;
    MatrixSet downs;
    int choices = 0;  // of one row
    int wave_rows = 0;
  };

  Layer prepare(const MoeOp& op, const ScratchSizes& sizes) const;
  void multiply(Commands& commands, const MoeOp& op, const Layer& layer, int first, int rows) const;
  void mix(Commands& commands, const MoeOp& op, const Layer& layer, int first, int rows) const;

  Gpu& gpu_;
  const Storage& storage_;
  const Matmul& matmul_;
  Lora& lora_;
  Place experts_;
  Place weights_;
  Place sorted_;
  Place blocks_;
  Place hidden_;
  Place outputs_;
  std::map<const MoeOp*, Layer> layers_;
};

}  // namespace nibble::vulkan
