#include "backend/cuda/offload/expert_slots.h"

#include <algorithm>
#include <utility>

#include "backend/cuda/offload/host_product.h"

namespace nibble::cuda {

double host_work(int rows) {
  constexpr double kGroupWork = 1.75;
  return divide_up(rows - 1, kMaxHostRows) * kGroupWork + (rows % kMaxHostRows == 1 ? 1 : 0);
}

ExpertSlots::ExpertSlots(int experts, int slots)
    : slots_(experts, kAbsent), owners_(slots, kAbsent), last_used_(experts) {}

void ExpertSlots::put(int expert, int slot) {
  if (const int evicted = std::exchange(owners_[slot], expert); evicted != kAbsent) slots_[evicted] = kAbsent;
  slots_[expert] = slot;
}

void ExpertSlots::clear() {
  std::ranges::fill(slots_, kAbsent);
  std::ranges::fill(owners_, kAbsent);
}

size_t ExpertSlots::choose_uploads(std::span<const int> missing, std::span<const int> rows, size_t most,
                                   const MissCosts& costs) {
  double work = 0;
  for (const int expert : missing) work += host_work(rows[expert]);
  size_t uploads = 0;
  // One more is worth it if the link would still end before the CPU does now.
  while (uploads < most && static_cast<double>(uploads + 1) * costs.upload < work * costs.compute) {
    work -= host_work(rows[missing[uploads++]]);
  }
  // Over a slow link, a few misses would never be worth one, and the cache would keep what no step wants any more.
  const double share = costs.compute / (costs.compute + costs.upload);
  owed_uploads_ = uploads != 0 ? 0 : owed_uploads_ + share * static_cast<double>(missing.size());
  if (owed_uploads_ < 2 || most == 0) return uploads;
  owed_uploads_ = 0;
  return 1;
}

std::vector<int> ExpertSlots::admit(std::span<const int> rows, const MissCosts& costs) {
  std::vector<int> missing;
  for (int expert = 0; expert < std::ssize(rows); ++expert) {
    if (rows[expert] != 0 && slots_[expert] == kAbsent) missing.push_back(expert);
  }
  // First those that would take the CPU longest, then those that are likeliest to be wanted again.
  std::ranges::sort(missing, std::greater(), [&](int expert) { return std::pair(rows[expert], last_used_[expert]); });
  ++step_;
  for (size_t expert = 0; expert < rows.size(); ++expert) {
    last_used_[expert] = rows[expert] != 0 ? step_ : last_used_[expert];
  }

  const auto used_at = [&](int slot) { return owners_[slot] == kAbsent ? -1 : last_used_[owners_[slot]]; };
  std::vector<int> spare;
  for (int slot = 0; slot < size() && !missing.empty(); ++slot) {
    if (used_at(slot) != step_) spare.push_back(slot);
  }
  missing.resize(choose_uploads(missing, rows, std::min(missing.size(), spare.size()), costs));
  std::ranges::partial_sort(spare, spare.begin() + std::ssize(missing), {}, used_at);
  for (size_t index = 0; index < missing.size(); ++index) put(missing[index], spare[index]);
  return missing;
}

}  // namespace nibble::cuda
