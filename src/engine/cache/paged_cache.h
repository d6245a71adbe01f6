#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "backend/step.h"
#include "engine/cache/page_pool.h"
#include "plan/memory_plan.h"

namespace nibble {

// The pages that one sequence holds.
struct PageClaim {
  struct Run {
    int first = 0;
    std::vector<int32_t> pages;

    int end() const { return first + static_cast<int>(pages.size()); }
  };

  std::vector<Run> runs;        // one for each cache group
  std::vector<PrefixKey> keys;  // the salt's, then one for each full page that has been hashed
  int published = 0;

  std::vector<PageTable> tables() const;
};

// Decides which pages hold which positions. A layer with a window keeps only the pages that it can still see.
class PagedCache {
 public:
  PagedCache(const std::vector<CacheGroup>& groups, bool share_prefixes);

  PageClaim new_claim(std::string_view salt) const;

  // Gives an empty claim the longest cached prefix of `tokens`, and returns its length.
  int reuse_prefix(PageClaim& claim, std::span<const int32_t> tokens);
  // Whether the claim could grow to `length` positions, `step_tokens` at a time, if nothing else grew.
  bool has_room(const PageClaim& claim, int length, int step_tokens) const;
  // Makes ready to compute these positions. False, with nothing taken, if pages are short.
  bool extend(PageClaim& claim, int first_position, int end_position);
  // Offers the full pages of these tokens to other sequences, from the next step on.
  void publish(PageClaim& claim, std::span<const int32_t> computed);
  void release(PageClaim& claim);

  // The share of pages held, in the fullest group.
  double usage() const;

 private:
  struct Group {
    Mask mask;
    PagePool pool;

    int first_page(int position) const { return mask.first_visible(position) / kPageTokens; }
  };

  static void hash_pages(PageClaim& claim, std::span<const int32_t> tokens);

  std::vector<Group> groups_;
  bool share_prefixes_;
  PrefixKey secret_;  // so that no client can make two prefixes collide
};

}  // namespace nibble
