#pragma once

#include <optional>

#include "backend/step.h"

namespace nibble {

// Bounds how long a prompt holds up the sequences that decode beside it, from the times of earlier steps.
//
// A step may take a fixed multiple of what decoding alone takes, so the smaller chunks cost a bounded share of the
// throughput on any device. When prompts queue up, the first few each add that much, as their clients are held up too.
// A prompt's row has one cost of its own, and one for each key that it attends to.
class StepPacer {
 public:
  struct Load {
    int decoding = 0;  // sequences
    int prompts = 0;   // that could have rows in this step
    int depth = 0;     // the furthest position at which one of those goes on
  };

  // They are never so few that prompts would starve.
  int prompt_rows(const Load& load) const;
  void record(const Step& step, double seconds);

 private:
  // In seconds.
  struct Costs {
    double row = 0;
    double key = 0;
  };

  double decoding_seconds_ = 0;
  std::optional<Costs> costs_;
};

}  // namespace nibble
