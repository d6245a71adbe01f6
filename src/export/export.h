#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "plan/load_plan.h"
#include "quant/rounder.h"

// Writing checkpoints. Each function takes a plan of one rank with no problems, gives the bytes of the tensors that it
// wrote, and throws an Error having left nothing behind.
namespace nibble {

struct ExportOptions {
  std::filesystem::path source;
  std::filesystem::path folder;
  bool language_model_only = false;
  int64_t shard_bytes = 5'000'000'000;
  int threads = 1;
  std::vector<std::pair<std::string, std::string>> record;  // of how it was made
};

struct QuantizeOptions {
  Scheme scheme{.group = 128};                // the type of its scales follows the model's, unless that is E4M3
  double bits = 0;                            // if not 0, a mean for the matrices that are quantized, with their scales
  std::vector<std::vector<int32_t>> windows;  // of text to calibrate on, or none
};

int64_t quantize_checkpoint(const LoadPlan& plan, const QuantizeOptions& options, const ExportOptions& output);

// `format` is compressed-tensors, gptq, awq or bf16.
int64_t convert_checkpoint(const LoadPlan& plan, const std::string& format, const ExportOptions& output);

}  // namespace nibble
