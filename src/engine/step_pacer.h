#pragma once

#include <optional>

#include "backend/step.h"

namespace nibble {

// Bounds how long a prompt holds up the sequences that decode beside it, from the times of earlier steps.
//
// A step may take a fixed multiple of what decoding alone takes, so the smaller chunks cost a bounded share of the
// throughput on any device. A prompt's row has one cost of its own, and one for each key that it attends to.
class StepPacer {
 public:
  // `depth` is the position of the first of them. They are never so few that prompts would starve.
  int prompt_rows(int decoding_sequences, int depth) const;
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
