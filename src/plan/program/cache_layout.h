#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/program/device_costs.h"

namespace nibble {

// How all the layers' caches draw on one pool of equal pages.
//
// Layers with the same mask keep the same positions. They are dealt into groups that each fill about a page, and a
// sequence has a page table for each group. So any page can serve a sliding window now, and full attention later.
// A recurrent state is a fixed number of the same pages.
struct CacheLayout {
  struct Place {
    int group = 0;
    int parts = 1;
    int plane = 0;
  };

  std::vector<Mask> groups;
  std::vector<Place> places;  // by CacheRef
  int planes = 1;
  int state_pages = 0;
  int lookback = 0;   // 1 if a drafter starts from the last position that was computed
  int lookahead = 0;  // 1 if a drafter's keys and values at a position depend on the next token

  // That a step has for each sequence.
  int tables() const { return static_cast<int>(groups.size()) + (state_pages == 0 ? 0 : kStateTables); }

  // Tells one rank's caches where they lie.
  PoolShape place(std::span<KvCache> caches, const DeviceCosts& costs, int pages, const StateShape& state = {}) const;

  // The most pages that a sequence holds when it has `length` tokens and advances by at most `step_tokens`.
  int64_t pages_held(int64_t length, int64_t step_tokens = 1) const;
};

// The largest pages that waste little: small ones would make the tables long.
CacheLayout lay_out_caches(std::span<const KvCache> caches, const DeviceCosts& costs);

// The same groups, for a pipeline stage that has only its `own` of `all` the caches. They are spread over the groups
// anew, so that a page shrinks with the stage.
CacheLayout lay_out_stage(CacheLayout whole, std::span<const KvCache> all, std::span<const KvCache> own,
                          const DeviceCosts& costs);

}  // namespace nibble
