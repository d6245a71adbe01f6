#include "engine/cache/paged_cache.h"

#include <algorithm>
#include <random>

#include "base/numbers.h"

namespace nibble {
namespace {

void absorb(PrefixKey& key, uint64_t value) {
  key.low = mix_bits(key.low ^ value) + key.high;
  key.high = mix_bits(key.high + value) ^ key.low;
}

}  // namespace

std::vector<PageTable> PageClaim::tables() const {
  std::vector<PageTable> tables;
  tables.reserve(runs.size());
  for (const Run& run : runs) tables.push_back({run.first, run.pages});
  return tables;
}

PagedCache::PagedCache(const std::vector<CacheGroup>& groups, bool share_prefixes) : share_prefixes_(share_prefixes) {
  groups_.reserve(groups.size());
  for (const CacheGroup& group : groups) groups_.push_back({group.mask, PagePool(group.pages)});
  std::random_device entropy;
  for (int i = 0; i < 4; ++i) absorb(secret_, entropy());
}

PageClaim PagedCache::new_claim(std::string_view salt) const {
  PrefixKey key = secret_;
  absorb(key, salt.size());
  for (const char character : salt) absorb(key, static_cast<unsigned char>(character));
  return {.runs = std::vector<PageClaim::Run>(groups_.size()), .keys = {key}};
}

void PagedCache::hash_pages(PageClaim& claim, std::span<const int32_t> tokens) {
  for (size_t page = claim.keys.size() - 1; page < tokens.size() / kPageTokens; ++page) {
    PrefixKey key = claim.keys.back();
    for (const int32_t token : tokens.subspan(page * kPageTokens, kPageTokens)) {
      absorb(key, static_cast<uint64_t>(token));
    }
    claim.keys.push_back(key);
  }
}

int PagedCache::reuse_prefix(PageClaim& claim, std::span<const int32_t> tokens) {
  if (!share_prefixes_) return 0;
  hash_pages(claim, tokens);
  // A prefix serves if each group has every page that the next position can see.
  int best = 0;
  std::vector<int> cached_since(groups_.size());
  for (int pages = 1; pages <= std::ssize(tokens) / kPageTokens; ++pages) {
    bool serves = true;
    for (size_t g = 0; g < groups_.size(); ++g) {
      if (!groups_[g].pool.find(claim.keys[pages])) cached_since[g] = pages;
      serves = serves && cached_since[g] <= groups_[g].first_page(pages * kPageTokens);
    }
    if (serves) best = pages;
  }
  for (size_t g = 0; g < groups_.size(); ++g) {
    PageClaim::Run& run = claim.runs[g];
    for (run.first = groups_[g].first_page(best * kPageTokens); run.end() < best;) {
      run.pages.push_back(*groups_[g].pool.find(claim.keys[run.end() + 1]));
      groups_[g].pool.hold(run.pages.back());
    }
  }
  claim.published = best;
  return best * kPageTokens;
}

bool PagedCache::has_room(const PageClaim& claim, int length, int step_tokens) const {
  for (size_t g = 0; g < groups_.size(); ++g) {
    const PageClaim::Run& run = claim.runs[g];
    const int64_t most =
        std::min(pages_held(groups_[g].mask, length, step_tokens), ceil_div(length, kPageTokens) - run.first);
    if (most - std::ssize(run.pages) > groups_[g].pool.available()) return false;
  }
  return true;
}

bool PagedCache::extend(PageClaim& claim, int first_position, int end_position) {
  const auto end_page = static_cast<int>(ceil_div(end_position, kPageTokens));
  bool enough = true;
  for (size_t g = 0; g < groups_.size(); ++g) {
    PageClaim::Run& run = claim.runs[g];
    const int passed = groups_[g].first_page(first_position) - run.first;
    for (int i = 0; i < passed; ++i) groups_[g].pool.release(run.pages[i]);
    run.pages.erase(run.pages.begin(), run.pages.begin() + passed);
    run.first += passed;
    enough = enough && end_page - run.end() <= groups_[g].pool.available();
  }
  for (size_t g = 0; enough && g < groups_.size(); ++g) {
    while (claim.runs[g].end() < end_page) claim.runs[g].pages.push_back(groups_[g].pool.allocate());
  }
  return enough;
}

void PagedCache::publish(PageClaim& claim, std::span<const int32_t> computed) {
  if (!share_prefixes_) return;
  hash_pages(claim, computed);
  for (; claim.published < std::ssize(computed) / kPageTokens; ++claim.published) {
    for (size_t g = 0; g < groups_.size(); ++g) {
      const PageClaim::Run& run = claim.runs[g];
      groups_[g].pool.publish(run.pages[claim.published - run.first], claim.keys[claim.published + 1]);
    }
  }
}

void PagedCache::release(PageClaim& claim) {
  for (size_t g = 0; g < groups_.size(); ++g) {
    // Last first, so that a prefix is forgotten from its end.
    for (auto page = claim.runs[g].pages.rbegin(); page != claim.runs[g].pages.rend(); ++page) {
      groups_[g].pool.release(*page);
    }
    claim.runs[g] = {};
  }
  claim.published = 0;
}

double PagedCache::usage() const {
  double fullest = 0;
  for (const Group& group : groups_) {
    fullest = std::max(fullest, static_cast<double>(group.pool.held()) / group.pool.size());
  }
  return fullest;
}

}  // namespace nibble
