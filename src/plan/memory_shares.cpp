#include "plan/memory_shares.h"

#include <algorithm>
#include <numeric>

namespace nibble {

std::vector<int64_t> share_memory(std::span<const MemoryRange> models, int64_t capacity) {
  std::vector<int64_t> shares(models.size());
  std::ranges::transform(models, shares.begin(), &MemoryRange::most);
  std::vector<size_t> by_size(models.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, {}, [&](size_t model) { return models[model].least; });

  for (size_t model = 0; model < models.size(); ++model) {
    std::vector<size_t> company = {model};
    int64_t spare = capacity - models[model].least;
    for (const size_t other : by_size) {
      if (other == model || models[other].least > spare) continue;
      company.push_back(other);
      spare -= models[other].least;
    }
    // Those with use for little go first, and leave the rest of their part to the others.
    const auto appetite = [&](size_t one) { return models[one].most - models[one].least; };
    std::ranges::stable_sort(company, {}, appetite);
    for (int64_t left = std::ssize(company); const size_t one : company) {
      const int64_t extra = std::min(appetite(one), spare / left--);
      spare -= extra;
      shares[one] = std::min(shares[one], models[one].least + extra);
    }
  }
  return shares;
}

}  // namespace nibble
