#pragma once

#include <cstdint>
#include <vector>

#include "backend/step.h"
#include "engine/cache/page_pool.h"

namespace nibble {

// The prefix cache's second tier, in host memory. Each page is saved once it is published, beside the next step, so
// that neither evicting it nor loading another in its place has to wait for a copy.
class HostCache {
 public:
  HostCache(int pages, int device_pages) : pool_(pages), unsaved_(device_pages) {}

  bool has(const PageKey& key) const { return pool_.find(key).has_value(); }

  // What becomes of the device's pages. One that is kept counts as just used.
  void keep(int32_t page, const PageKey& key);
  void forget(const PageKey& key) { pool_.forget(key); }
  void overwrite(int32_t page) { awaits_saves_ = awaits_saves_ || unsaved_[page]; }

  // Into this page of the device's, which must be held until the next step has been planned.
  void load(const PageKey& key, int32_t page);
  // Once that step has taken all its pages, and before it publishes any.
  void add_moves_to(Step& step);

 private:
  PagePool pool_;  // holds the pages that are yet to be moved
  std::vector<PageMove> saves_;
  std::vector<PageMove> loads_;
  std::vector<bool> unsaved_;  // by the device's page
  bool awaits_saves_ = false;
};

}  // namespace nibble
