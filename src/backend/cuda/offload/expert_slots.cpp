#include "backend/cuda/offload/expert_slots.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/cuda/offload/host_product.h"

namespace nibble::cuda {

double host_work(int rows) {
  constexpr double kGroupWork = 1.75;
  return divide_up(rows - 1, kMaxHostRows) * kGroupWork + (rows % kMaxHostRows == 1 ? 1 : 0);
}

ExpertSlots::ExpertSlots(int experts, int slots)
    : slots_(experts, kAbsent), owners_(slots, kAbsent), last_used_(experts), by_age_(slots) {
  std::iota(by_age_.begin(), by_age_.end(), 0);
}

void ExpertSlots::put(int expert, int slot) {
  if (const int evicted = std::exchange(owners_[slot], expert); evicted != kAbsent) slots_[evicted] = kAbsent;
  slots_[expert] = slot;
  prepared_ = false;
}

void ExpertSlots::clear() {
  std::ranges::fill(slots_, kAbsent);
  std::ranges::fill(owners_, kAbsent);
  prepared_ = false;
}

size_t ExpertSlots::choose_uploads(std::span<const int> missing, std::span<const int> rows, size_t most,
                                   const MissCosts& costs) {
  double work = 0;
  for (const int expert : missing) work += host_work(rows[expert]);
  size_t uploads = 0;
  // One more is worth it if the link would still end before the CPU does now.
  while (uploads < most && costs.latency + static_cast<double>(uploads + 1) * costs.upload < work * costs.compute) {
    work -= host_work(rows[missing[uploads++]]);
  }
  // Over a slow link, a few misses would never be worth one, and the cache would keep what no step wants any more.
  const double share = costs.compute / (costs.compute + costs.upload);
  owed_uploads_ = uploads != 0 ? 0 : owed_uploads_ + share * static_cast<double>(missing.size());
  if (owed_uploads_ < 2 || most == 0) return uploads;
  owed_uploads_ = 0;
  return 1;
}

void ExpertSlots::prepare() {
  if (std::exchange(prepared_, true)) return;
  std::ranges::sort(by_age_, {}, [&](int slot) { return std::pair(used_at(slot), slot); });
}

std::vector<int> ExpertSlots::admit(std::span<const int> rows, const MissCosts& costs) {
  prepare();
  ++step_;
  std::vector<int> missing;
  missing.reserve(kMaxTopK);
  size_t spare = owners_.size();
  for (int expert = 0; expert < std::ssize(rows); ++expert) {
    if (rows[expert] == 0) continue;
    if (slots_[expert] == kAbsent) {
      missing.push_back(expert);
    } else {
      last_used_[expert] = step_;
      --spare;
    }
  }
  // First those that would take the CPU longest, then those that are likeliest to be wanted again.
  std::ranges::sort(missing, std::greater(), [&](int expert) { return std::pair(rows[expert], last_used_[expert]); });
  for (const int expert : missing) last_used_[expert] = step_;
  missing.resize(choose_uploads(missing, rows, std::min(missing.size(), spare), costs));
  for (auto slot = by_age_.begin(); const int expert : missing) {
    while (used_at(*slot) == step_) ++slot;
    put(expert, *slot);
  }
  prepared_ = false;
  return missing;
}

}  // namespace nibble::cuda
