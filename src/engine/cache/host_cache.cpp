#include "engine/cache/host_cache.h"

#include <utility>

namespace nibble {

void HostCache::keep(int32_t page, const PageKey& key) {
  if (const std::optional<int32_t> known = pool_.find(key)) {
    pool_.hold(*known);
    pool_.release(*known);
  } else if (pool_.available() != 0) {
    pool_.publish(saves_.emplace_back(PageMove{page, pool_.allocate()}).host_page, key);
    unsaved_[page] = true;
  }
}

void HostCache::load(const PageKey& key, int32_t page) {
  pool_.hold(loads_.emplace_back(PageMove{page, *pool_.find(key)}).host_page);
}

void HostCache::add_moves_to(Step& step) {
  step.saves = std::exchange(saves_, {});
  step.loads = std::exchange(loads_, {});
  step.awaits_saves = std::exchange(awaits_saves_, false);
  for (const PageMove& save : step.saves) {
    unsaved_[save.page] = false;
    pool_.release(save.host_page);
  }
  for (const PageMove& load : step.loads) pool_.release(load.host_page);
}

}  // namespace nibble
