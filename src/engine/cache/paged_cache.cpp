#include "engine/cache/paged_cache.h"

#include <algorithm>

#include "base/numbers.h"
#include "engine/cache/request_keys.h"

namespace nibble {

int64_t PageTables::held() const {
  int64_t pages = std::ssize(state.own);
  for (const Table& table : tables) pages += std::ssize(table.pages);
  return pages;
}

PagedCache::PagedCache(CacheLayout layout, int pages, bool prefix_caching, int host_pages)
    : layout_(std::move(layout)),
      host_(host_pages == 0 ? nullptr : std::make_unique<HostCache>(host_pages, pages)),
      pool_(pages, host_.get()) {
  if (prefix_caching) hasher_.emplace();
}

PageTables PagedCache::new_tables(std::string_view salt, std::span<const PromptImage> images) {
  PageTables own{.tables = std::vector<PageTables::Table>(layout_.groups.size()), .images = images};
  if (hasher_) own.keys = {hasher_->extend({}, std::as_bytes(std::span(salt)))};
  return own;
}

void PagedCache::hash_pages(PageTables& own, std::span<const int32_t> tokens) {
  for (int64_t page = std::ssize(own.keys) - 1; page < full_pages(tokens); ++page) {
    own.keys.push_back(hasher_->extend(
        own.keys.back(), std::as_bytes(tokens.subspan(page * kPageTokens, kPageTokens + layout_.lookahead))));
    const auto first = static_cast<int>(page * kPageTokens);
    own.keys.back() = extend_by_images(*hasher_, own.keys.back(), own.images, first, first + kPageTokens);
  }
}

// A prefix serves if each group has every page that the next position can see.
int PagedCache::reusable_pages(const PageTables& own, int pages, bool with_state, bool with_host) const {
  const auto has = [&](const PageKey& key) { return with_host ? pool_.can_load(key) : pool_.find(key).has_value(); };
  const auto has_snapshot = [&](const PrefixKey& key) {
    // Most lack their first page.
    return !states_.exists() || (has({key, own.tables.size()}) && std::ranges::all_of(states_.snapshot_keys(key), has));
  };
  for (int page = pages - 1; page >= 0; --page) {
    if (with_state && page + 1 == pages && !has_snapshot(own.keys[pages])) pages = page;
    for (size_t group = 0; group < own.tables.size() && page < pages; ++group) {
      if (page >= first_page(group, pages * kPageTokens) && !has({own.keys[page + 1], group})) pages = page;
    }
  }
  return pages;
}

int PagedCache::find_prefix(PageTables& own, std::span<const int32_t> tokens) {
  if (!hasher_) return 0;
  hash_pages(own, tokens);
  return reusable_pages(own, full_pages(tokens), true, true) * kPageTokens;
}

int PagedCache::reuse_prefix(PageTables& own, std::span<const int32_t> tokens) {
  if (hasher_) hash_pages(own, tokens);
  const int length = hasher_ ? reusable_pages(own, full_pages(tokens), true) * kPageTokens : 0;
  share(own, length, [&](size_t group, int page) { return *pool_.find({own.keys[page + 1], group}); });
  if (!hasher_ || !states_.exists()) return length;
  const int seen = own.tables.empty() ? 0 : reusable_pages(own, full_pages(tokens), false, true);
  states_.resume(own.state, own.keys, length, seen * kPageTokens);
  return length;
}

std::vector<PageKey> PagedCache::keys_of_prefix(const PageTables& own, int pages) const {
  std::vector<PageKey> keys = states_.snapshot_keys(own.keys[pages]);
  for (size_t group = 0; group < own.tables.size(); ++group) {
    for (int page = first_page(group, pages * kPageTokens); page < pages; ++page) {
      keys.push_back({own.keys[page + 1], group});
    }
  }
  return keys;
}

int PagedCache::load_prefix(PageTables& own, std::span<const int32_t> tokens, int reused, int length, int64_t spared) {
  if (!host_ || find_prefix(own, tokens) <= reused) return reused;
  // Giving up pages can push others out of host memory, so the prefix is found again.
  release(own);
  const int pages = reusable_pages(own, full_pages(tokens), true, true);
  const std::vector<PageKey> keys = pages == 0 ? std::vector<PageKey>() : keys_of_prefix(own, pages);
  const int64_t in_use = std::ranges::count_if(keys, [&](const PageKey& key) {
    const std::optional<int32_t> page = pool_.find(key);
    return page && pool_.holders(*page) != 0;
  });
  // A snapshot is held beside the sequence's own state.
  const int64_t needed = std::max(layout_.pages_held(length) + layout_.state_pages, std::ssize(keys)) - in_use;
  if (needed > pool_.available() - spared) return reuse_prefix(own, tokens);

  std::vector<int32_t> held;
  std::vector<PageKey> missing;
  for (const PageKey& key : keys) {
    if (const std::optional<int32_t> page = pool_.find(key)) {
      pool_.hold(held.emplace_back(*page));
    } else {
      missing.push_back(key);
    }
  }
  for (const PageKey& key : missing) {
    host_->load(key, held.emplace_back(pool_.allocate()));
    pool_.publish(held.back(), key);
  }
  const int loaded = reuse_prefix(own, tokens);
  for (const int32_t page : held) pool_.release(page);
  return loaded;
}

void PagedCache::fork(PageTables& parent, int length, PageTables& own) {
  own.keys = parent.keys;
  if (length != 0) states_.fork(parent.state, own.state);
  share(own, length,
        [&](size_t group, int page) { return parent.tables[group].pages[page - parent.tables[group].first]; });
}

void PagedCache::share(PageTables& own, int length, FunctionRef<int32_t(size_t, int)> page_at) {
  own.end = static_cast<int>(ceil_div(length, kPageTokens));
  own.borrows_last = length % kPageTokens != 0;
  own.published = length / kPageTokens;
  for (size_t group = 0; group < own.tables.size(); ++group) {
    PageTables::Table& table = own.tables[group];
    table.first = first_page(group, length);
    for (int page = table.first; page < own.end; ++page) pool_.hold(table.pages.emplace_back(page_at(group, page)));
  }
}

void PagedCache::trim(PageTables& own, int position) {
  for (size_t group = 0; group < own.tables.size(); ++group) {
    PageTables::Table& table = own.tables[group];
    const int passed = std::max(first_page(group, position - layout_.lookback) - table.first, 0);
    for (const int32_t page : std::span(table.pages).first(passed)) pool_.release(page);
    table.pages.erase(table.pages.begin(), table.pages.begin() + passed);
    table.first += passed;
  }
}

int PagedCache::extend(PageTables& own, int end, std::vector<PageCopy>& copies) {
  if (!states_.allocate(own.state)) return 0;
  if (own.borrows_last) {
    if (pool_.available() < std::ssize(own.tables)) return 0;
    for (PageTables::Table& table : own.tables) {
      const PageCopy& copy = copies.emplace_back(PageCopy{table.pages.back(), pool_.allocate()});
      pool_.release(copy.from);
      table.pages.back() = copy.to;
    }
    own.borrows_last = false;
  }
  return extend_sparing(own, end, 0);
}

int PagedCache::extend_sparing(PageTables& own, int end, int64_t spared) {
  for (; own.end * kPageTokens < end && pool_.available() - spared >= std::ssize(own.tables); ++own.end) {
    for (PageTables::Table& table : own.tables) table.pages.push_back(pool_.allocate());
  }
  return std::min(end, own.end * kPageTokens);
}

void PagedCache::add_to(PageTables& own, Step& step) {
  for (const PageTables::Table& table : own.tables) step.add_table(table.first, table.pages);
  states_.add_to(own.state, step);
}

void PagedCache::publish(PageTables& own, std::span<const int32_t> computed) {
  if (!hasher_) return;
  hash_pages(own, computed);
  states_.publish(own.state, own.keys);
  for (; own.published < full_pages(computed); ++own.published) {
    for (size_t group = 0; group < own.tables.size(); ++group) {
      const PageTables::Table& table = own.tables[group];
      // The shortest of windows can pass a page before its last token is known.
      if (own.published < table.first) continue;
      pool_.publish(table.pages[own.published - table.first], {own.keys[own.published + 1], group});
    }
  }
}

// Last first, so that a prefix is forgotten from its end.
void PagedCache::release(PageTables& own) {
  states_.release(own.state, own.keys);
  for (int page = own.end - 1; page >= 0; --page) {
    for (const PageTables::Table& table : own.tables) {
      if (page >= table.first) pool_.release(table.pages[page - table.first]);
    }
  }
  own = {
      .tables = std::vector<PageTables::Table>(own.tables.size()), .keys = std::move(own.keys), .images = own.images};
}

int64_t PagedCache::pages_missing(const PageTables& own, int length) const {
  return std::max<int64_t>(0, layout_.pages_held(length) - own.held()) +
         (own.borrows_last ? std::ssize(own.tables) : 0);
}

int64_t PagedCache::pages_held_only_by(std::span<const PageTables* const> holders) const {
  std::unordered_map<int32_t, int> shared;
  int64_t pages = 0;
  const auto count = [&](const std::vector<int32_t>& held) {
    pages += std::ranges::count_if(
        held, [&](int32_t page) { return pool_.holders(page) == 1 || ++shared[page] == pool_.holders(page); });
  };
  for (const PageTables* holder : holders) {
    for (const PageTables::Table& table : holder->tables) count(table.pages);
    for (const auto* held : {&holder->state.own, &holder->state.borrowed, &holder->state.unpublished}) count(*held);
  }
  return pages;
}

}  // namespace nibble
