#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/blocks.h"

namespace nibble::cuda {

// Seconds for one of a layer's experts.
struct MissCosts {
  double upload = 0;
  double compute = 0;  // for one row on the CPU
  double latency = 0;  // what any upload takes besides its bytes
};

// The CPU's time for so many rows of an expert, in times for one.
double host_work(int rows);

// Which of a layer's experts are on the GPU. The longest unused gives way.
class ExpertSlots {
 public:
  ExpertSlots(int experts, int slots);

  int size() const { return static_cast<int>(owners_.size()); }
  // Or kAbsent.
  int slot_of(int expert) const { return slots_[expert]; }
  void put(int expert, int slot);
  void clear();

  // Does the part of admit() that needs no choices, while the host has nothing else to do.
  void prepare();
  // Takes a step's rows for each expert, and gives slots to as many of the missing ones as ends the layer soonest. It
  // returns those, which must be uploaded. The CPU meanwhile computes the ones that still have none.
  std::vector<int> admit(std::span<const int> rows, const MissCosts& costs);

 private:
  int64_t used_at(int slot) const { return owners_[slot] == kAbsent ? -1 : last_used_[owners_[slot]]; }
  size_t choose_uploads(std::span<const int> missing, std::span<const int> rows, size_t most, const MissCosts& costs);

  std::vector<int> slots_;
  std::vector<int> owners_;
  std::vector<int64_t> last_used_;  // by expert
  std::vector<int> by_age_;         // slots, the longest unused first
  bool prepared_ = false;
  int64_t step_ = 0;
  double owed_uploads_ = 0;
};

}  // namespace nibble::cuda
