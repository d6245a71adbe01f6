#pragma once

#include "cli/flags/flags.h"

namespace nibble {

// --speculative-config, and the flags that stand for one of its keys.
class SpeculationFlags {
 public:
  // This must outlive the parsing.
  void add_to(Flags& flags);
  // After it, once the model's own location is known.
  void apply(Options& options) const;

 private:
  Config config_;
  std::string method_;
  std::string model_;
  int drafts_ = 0;
};

}  // namespace nibble
