#pragma once

#include "cli/flags/flags.h"

namespace nibble {

// vLLM's flags for LoRA.
class AdapterFlags {
 public:
  // This must outlive the parsing.
  void add_to(Flags& flags, AdapterOptions& options);
  // After it, once the model's own names are known.
  void apply(Options& options) const;

 private:
  bool enabled_ = false;
};

}  // namespace nibble
