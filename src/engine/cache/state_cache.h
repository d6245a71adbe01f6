#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/step.h"
#include "engine/cache/page_pool.h"

namespace nibble {

// The pages of one sequence's recurrent state.
struct StatePages {
  std::vector<int32_t> own;
  std::vector<int32_t> borrowed;  // a snapshot's or a parent's, which its next step reads in place of its own
  int absorbed = 0;

  // Snapshots are known by the lengths of their prefixes.
  std::vector<int32_t> unpublished;  // of the latest
  int latest = 0;
  int passing = 0;   // one that the next of its kind replaces
  int lasting = 0;   // one that a later request is likely to want
  int branches = 0;  // where its tokens part from an earlier request's
};

// A recurrent state cannot be cut back, so a prefix is reused only up to a snapshot of it. A step writes a snapshot
// on its way, and a sequence starts by reading another's pages, so no state is ever copied.
//
// Snapshots are taken just before a prompt's end, where the next turn of a chat will part from it; where requests were
// seen to part; and every so often, each of those replacing the one before.
class StateCache {
 public:
  // Snapshots are published as cache groups from `first_group` on. `keys` are always those of PageTables.
  StateCache(PagePool& pool, int pages, size_t first_group) : pool_(pool), pages_(pages), first_group_(first_group) {}

  bool exists() const { return pages_ != 0; }
  bool has_snapshot(const PrefixKey& key) const;
  std::vector<PageKey> snapshot_keys(const PrefixKey& key) const;

  // These are for a sequence with no pages. `branches` is how far its keys and values are cached.
  void resume(StatePages& state, std::span<const PrefixKey> keys, int length, int branches);
  void fork(StatePages& parent, StatePages& state);

  // False if there is no room.
  bool allocate(StatePages& state);
  // For a step that would take the sequence to `end`. Gives the end that it may have.
  int plan_snapshot(StatePages& state, std::span<const PrefixKey> keys, int end, int prompt_length);
  // For the step's last sequence. The step must take no more pages.
  void add_to(StatePages& state, Step& step);
  void publish(StatePages& state, std::span<const PrefixKey> keys);
  void release(StatePages& state, std::span<const PrefixKey> keys);

 private:
  std::vector<int32_t> hold_snapshot(const PrefixKey& key);
  void renew_snapshots(std::span<const PrefixKey> keys, int lasting);
  std::vector<int32_t> take_pages();
  void give_up(std::vector<int32_t>& pages);

  PagePool& pool_;
  int pages_;
  size_t first_group_;
};

}  // namespace nibble
