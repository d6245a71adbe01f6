#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "backend/step.h"
#include "base/function_ref.h"
#include "engine/cache/host_cache.h"
#include "engine/cache/state_cache.h"
#include "engine/request.h"
#include "plan/program/cache_layout.h"

namespace nibble {

// The pages that one sequence holds.
struct PageTables {
  struct Table {
    int first = 0;
    std::vector<int32_t> pages;
  };

  std::vector<Table> tables;    // one for each cache group
  int end = 0;                  // the page after the last, in all of them
  bool borrows_last = false;    // that page is another sequence's too, and must be copied before it is written
  std::vector<PrefixKey> keys;  // the salt's, then one for each full page that has been hashed
  int published = 0;
  StatePages state;
  std::span<const PromptImage> images;  // which the keys cover

  int64_t held() const;
};

// Decides which pages hold which positions. A layer with a window keeps only the pages that it can still see.
class PagedCache {
 public:
  PagedCache(CacheLayout layout, int pages, bool prefix_caching, int host_pages = 0);
  PagedCache(const PagedCache&) = delete;
  PagedCache& operator=(const PagedCache&) = delete;

  PageTables new_tables(std::string_view salt, std::span<const PromptImage> images = {});

  // What the calls below take as the tokens of a sequence's first positions. Pages may depend on one more.
  std::span<const int32_t> tokens_behind(std::span<const int32_t> all, int positions) const {
    return all.first(std::min<size_t>(positions + layout_.lookahead, all.size()));
  }

  // How many of the tokens are cached, on the device or in host memory.
  int find_prefix(PageTables& own, std::span<const int32_t> tokens);
  // Gives empty tables the pages that the device has, and returns how many tokens that is.
  int reuse_prefix(PageTables& own, std::span<const int32_t> tokens);
  // After that has given `reused`: trades them for a longer prefix from host memory, if there is one and the sequence
  // could still reach `length` and leave so many pages to others. It must then run in the next step.
  int load_prefix(PageTables& own, std::span<const int32_t> tokens, int reused, int length, int64_t spared);
  // Gives empty tables the first `length` positions of another sequence, which may end within a page.
  void fork(PageTables& parent, int length, PageTables& own);

  // Gives up what this position and those after it cannot see.
  void trim(PageTables& own, int position);
  // Takes pages for the positions before `end`, as far as there are any, and returns how far that is.
  int extend(PageTables& own, int end, std::vector<PageCopy>& copies);
  // Likewise, but it leaves so many pages to others.
  int extend_sparing(PageTables& own, int end, int64_t spared);
  // Once every sequence of a step has been extended. Gives the end that this one may have.
  int plan_snapshot(PageTables& own, int end, int prompt_length) {
    return states_.plan_snapshot(own.state, own.keys, end, prompt_length);
  }
  // Once the step has taken all its pages, and is sure to run.
  void add_moves_to(Step& step) {
    if (host_) host_->add_moves_to(step);
  }
  // For the step's last sequence, once the step has taken all its pages.
  void add_to(PageTables& own, Step& step);
  // Offers the full pages of these tokens to other sequences, from the next step on.
  void publish(PageTables& own, std::span<const int32_t> computed);
  void release(PageTables& own);

  // How many more pages it needs to reach this length.
  int64_t pages_missing(const PageTables& own, int length) const;
  // How many would become available if all these were released.
  int64_t pages_held_only_by(std::span<const PageTables* const> holders) const;
  int available() const { return pool_.available(); }
  double usage() const { return static_cast<double>(pool_.held()) / pool_.size(); }

 private:
  int first_page(size_t group, int position) const {
    return layout_.groups[group].first_visible(position) / kPageTokens;
  }
  int full_pages(std::span<const int32_t> tokens) const {
    return std::max(static_cast<int>(tokens.size()) - layout_.lookahead, 0) / kPageTokens;
  }
  // Of the first so many pages, how many can be reused.
  int reusable_pages(const PageTables& own, int pages, bool with_state, bool with_host = false) const;
  // All that the position after so many pages needs.
  std::vector<PageKey> keys_of_prefix(const PageTables& own, int pages) const;
  void hash_pages(PageTables& own, std::span<const int32_t> tokens);
  // Fills empty tables with what position `length` can see.
  void share(PageTables& own, int length, FunctionRef<int32_t(size_t group, int page)> page_at);

  CacheLayout layout_;
  std::unique_ptr<HostCache> host_;  // or none
  PagePool pool_;
  StateCache states_{pool_, layout_.state_pages, layout_.groups.size()};
  std::optional<PrefixHasher> hasher_;  // none without prefix caching
};

}  // namespace nibble
