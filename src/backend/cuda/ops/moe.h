#pragma once

#include "backend/cuda/kernels/moe/resident_experts.h"
#include "backend/cuda/offload/host_experts.h"
#include "backend/cuda/ops/lora.h"
#include "backend/cuda/step_upload.h"

namespace nibble::cuda {

// A MoeOp's matrices, as kernels look them up by expert.
struct ExpertSet {
  ExpertSet(Gpu& gpu, const Storage& storage, const MoeOp& op);

  MatrixView* views = nullptr;  // on the GPU: the gates, then the ups, then the downs
  Operand gate;
  Operand up;
  Operand down;
  bool gated = true;
  bool pairs = true;  // every gate can share a launch with its up
  bool alike = true;  // in size and layout, with no column order or transforms
  bool some_absent = false;
  bool in_host = false;
};

// Runs a MoeOp without asking the GPU anything, so that it can be recorded in a graph.
class Moe {
 public:
  Moe(Gpu& gpu, Precision precision, Matmul& matmul, Lora& lora, const ScratchSizes& sizes);

  void run(const MoeOp& op, const ExpertSet& set, const Storage& storage, const UploadedStep& step, HostExperts* host);

 private:
  // For any experts, and any number of tokens.
  void route_and_mix(const Mixture& mixture, const ExpertSet& set, int width,
                     FunctionRef<void(const ExpertChoice&)> choose);
  int choose_tile_rows(const ExpertSet& set, const RouterMath& router, int tokens) const;

  Gpu& gpu_;
  Precision precision_;
  Matmul& matmul_;
  Lora& lora_;
  ScratchArea routing_;
  ScratchArea hidden_;
  ScratchArea outputs_;
};

}  // namespace nibble::cuda
