#include "engine/cache/state_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace nibble {
namespace {

// Room for the assistant's header, and an opening of its reasoning that the next turn will lack.
constexpr int kPromptMargin = 32;
constexpr int kMinBranchGain = 64;
constexpr int kPassingInterval = 512;

int page_floor(int position) { return position / kPageTokens * kPageTokens; }

}  // namespace

bool StateCache::has_snapshot(const PrefixKey& key) const {
  for (int page = 0; page < pages_; ++page) {
    if (!pool_.find({key, first_group_ + page})) return false;
  }
  return true;
}

std::vector<PageKey> StateCache::snapshot_keys(const PrefixKey& key) const {
  std::vector<PageKey> keys(pages_);
  for (int page = 0; page < pages_; ++page) keys[page] = {key, first_group_ + page};
  return keys;
}

std::vector<int32_t> StateCache::hold_snapshot(const PrefixKey& key) {
  std::vector<int32_t> pages(pages_);
  for (int page = 0; page < pages_; ++page) pool_.hold(pages[page] = *pool_.find({key, first_group_ + page}));
  return pages;
}

std::vector<int32_t> StateCache::take_pages() {
  std::vector<int32_t> pages(pool_.available() < pages_ ? 0 : pages_);
  for (int32_t& page : pages) page = pool_.allocate();
  return pages;
}

void StateCache::give_up(std::vector<int32_t>& pages) {
  for (const int32_t page : std::exchange(pages, {})) pool_.release(page);
}

void StateCache::resume(StatePages& state, std::span<const PrefixKey> keys, int length, int branches) {
  state = {.absorbed = length, .latest = length, .branches = branches < length + kMinBranchGain ? 0 : branches};
  if (length != 0) state.borrowed = hold_snapshot(keys[length / kPageTokens]);
}

// The parent moves on to new pages, as its choices may start much later.
void StateCache::fork(StatePages& parent, StatePages& state) {
  if (parent.borrowed.empty()) parent.borrowed = std::exchange(parent.own, {});
  state = {.borrowed = parent.borrowed, .absorbed = parent.absorbed, .latest = parent.absorbed};
  for (const int32_t page : state.borrowed) pool_.hold(page);
}

bool StateCache::allocate(StatePages& state) {
  if (state.own.empty()) state.own = take_pages();
  return std::ssize(state.own) == pages_;
}

int StateCache::plan_snapshot(StatePages& state, std::span<const PrefixKey> keys, int end, int prompt_length) {
  if (!exists() || keys.empty() || !state.unpublished.empty()) return end;
  const auto passes = [&](int length) { return length > state.absorbed && length <= end; };
  const int before_end = page_floor(prompt_length - kPromptMargin);
  int length = page_floor(end);
  if (passes(state.branches) && state.branches != before_end) {
    length = state.branches;
    // A step takes only one.
    if (passes(before_end)) end = length = std::min(length, before_end);
  } else if (passes(before_end)) {
    length = before_end;
  } else if (!passes(length) || length < state.latest + kPassingInterval) {
    return end;
  }
  if (length == before_end) state.lasting = length;
  const bool known = length / kPageTokens < std::ssize(keys);
  if (known && has_snapshot(keys[length / kPageTokens])) return end;
  state.unpublished = take_pages();
  if (!state.unpublished.empty()) state.latest = length;
  return end;
}

void StateCache::add_to(StatePages& state, Step& step) {
  if (!exists()) return;
  StepSequence& sequence = step.sequences.back();
  step.add_table(0, state.borrowed.empty() ? state.own : state.borrowed);
  if (state.borrowed.empty()) {
    step.tables.push_back(step.tables.back());
  } else {
    step.add_table(0, state.own);
  }
  const bool takes_snapshot = !state.unpublished.empty() && state.latest > state.absorbed;
  step.add_table(0, takes_snapshot ? std::span(state.unpublished) : std::span<int32_t>());
  sequence.snapshot_end = takes_snapshot ? state.latest : 0;
  sequence.absorbed = std::exchange(state.absorbed, sequence.kept_end());
  give_up(state.borrowed);
}

void StateCache::publish(StatePages& state, std::span<const PrefixKey> keys) {
  if (state.unpublished.empty() || state.latest / kPageTokens >= std::ssize(keys)) return;
  for (int page = 0; page < pages_; ++page) {
    pool_.publish(state.unpublished[page], {keys[state.latest / kPageTokens], first_group_ + page});
  }
  give_up(state.unpublished);
  if (state.latest == state.lasting || state.latest == state.branches) return;
  const int replaced = std::exchange(state.passing, state.latest);
  for (int page = 0; page < pages_ && replaced != 0; ++page) {
    pool_.forget({keys[replaced / kPageTokens], first_group_ + page});
  }
}

// They are made as young as their keys and values. An agent's next turn may part from it many requests back, but all of
// those would crowd the pool. So each doubling of the distance from the end keeps its earliest.
void StateCache::renew_snapshots(std::span<const PrefixKey> keys, int lasting) {
  size_t last_band = 0;
  for (size_t page = 1; page < keys.size(); ++page) {
    const size_t band = std::bit_width(keys.size() - page);
    if ((band == last_band && page != static_cast<size_t>(lasting / kPageTokens)) || !has_snapshot(keys[page])) {
      continue;
    }
    std::vector<int32_t> renewed = hold_snapshot(keys[page]);
    give_up(renewed);
    last_band = band;
  }
}

void StateCache::release(StatePages& state, std::span<const PrefixKey> keys) {
  if (exists() && state.absorbed != 0) renew_snapshots(keys, state.lasting);
  for (std::vector<int32_t>* pages : {&state.own, &state.borrowed, &state.unpublished}) give_up(*pages);
  state = {};
}

}  // namespace nibble
