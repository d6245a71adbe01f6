#pragma once

#include <span>

#include "base/log/progress_bar.h"
#include "export/export.h"
#include "export/packers/packer.h"

namespace nibble {

// A copy of a checkpoint in which the caller replaces some modules.
class Rewrite {
 public:
  // Copies every other tensor. Without a packer, the result is unquantized.
  Rewrite(const LoadPlan& plan, std::span<const StoredModule> all, std::span<const StoredModule* const> replaced,
          const Packer* packer, const ExportOptions& options);

  CheckpointWriter& writer() { return writer_; }
  // Once a module's weights are written.
  void finish_module(const StoredModule& module, const std::vector<float>& bias);
  int64_t finish();

 private:
  void copy(const Tensor& tensor, bool needed);

  const LoadPlan& plan_;
  const Packer* packer_;
  const ExportOptions& options_;
  CheckpointWriter writer_;
  std::vector<std::string> unquantized_;
  ProgressBar progress_;
};

}  // namespace nibble
