#pragma once

#include <span>

#include "export/export.h"
#include "export/stored_modules.h"

namespace nibble {

// Writes every quantized module of `all` in bf16, laid out as the family's unquantized checkpoints are.
int64_t dequantize_checkpoint(const LoadPlan& plan, std::span<const StoredModule> all, const ExportOptions& output);

}  // namespace nibble
