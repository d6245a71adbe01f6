#include "plan/program/cache_layout.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/numbers.h"

namespace nibble {
namespace {

constexpr double kMinFill = 0.94;
constexpr int kBlocksInBarePage = 32;  // of a model without attention
constexpr int64_t kMinSlotBytes = 16;  // of a stage that caches nothing, and still has every page

// Layers that agree in mask and size.
struct Kind {
  Mask mask;
  int64_t layer_bytes = 0;
  std::vector<CacheRef> caches;
  int parts = 1;

  int64_t part_bytes() const { return layer_bytes / parts; }
  int64_t per_page(int64_t page_bytes) const { return std::min(page_bytes / part_bytes(), std::ssize(caches)); }
};

// The share of its pages that the worst kind fills.
double fill_of(const std::vector<Kind>& kinds, int64_t page_bytes) {
  double worst = 1;
  for (const Kind& kind : kinds) {
    if (page_bytes < kind.part_bytes()) return 0;
    const int64_t layers = std::ssize(kind.caches);
    const int64_t taken = ceil_div(layers, kind.per_page(page_bytes)) * page_bytes;
    worst = std::min(worst, static_cast<double>(layers * kind.part_bytes()) / static_cast<double>(taken));
  }
  return worst;
}

int64_t choose_page_bytes(const std::vector<Kind>& kinds) {
  std::pair<double, int64_t> best;
  for (const Kind& kind : kinds) {
    for (int64_t layers = 1; layers <= std::ssize(kind.caches); ++layers) {
      const int64_t bytes = layers * kind.part_bytes();
      best = std::max(best, {std::min(fill_of(kinds, bytes), kMinFill), bytes});
    }
  }
  return best.second;
}

std::vector<Kind> kinds_of(std::span<const KvCache> caches, const DeviceCosts& costs) {
  std::vector<Kind> kinds;
  for (CacheRef index = 0; index < std::ssize(caches); ++index) {
    const Kind own{caches[index].mask, costs.page_bytes(caches[index])};
    auto kind = std::ranges::find_if(
        kinds, [&](const Kind& other) { return other.mask == own.mask && other.layer_bytes == own.layer_bytes; });
    if (kind == kinds.end()) kind = kinds.insert(kind, own);
    kind->caches.push_back(index);
  }
  return kinds;
}

}  // namespace

CacheLayout lay_out_caches(std::span<const KvCache> caches, const DeviceCosts& costs) {
  if (caches.empty()) return {};
  std::vector<Kind> kinds = kinds_of(caches, costs);

  // Cut to about one size, the layers of every kind can fill a page.
  const int64_t smallest = std::ranges::min(kinds, {}, &Kind::layer_bytes).layer_bytes;
  for (Kind& kind : kinds) {
    const int heads = caches[kind.caches.front()].kv_heads;
    kind.parts = static_cast<int>(std::min<int64_t>(heads, kind.layer_bytes / smallest));
    while (heads % kind.parts != 0) --kind.parts;
  }

  const int64_t page_bytes = choose_page_bytes(kinds);
  int64_t planes = 0;
  for (const Kind& kind : kinds) planes = std::gcd(planes, kind.per_page(page_bytes));
  CacheLayout layout{.places = std::vector<CacheLayout::Place>(caches.size()), .planes = static_cast<int>(planes)};
  for (const Kind& kind : kinds) {
    for (int n = 0; n < std::ssize(kind.caches); ++n) {
      if (n % kind.per_page(page_bytes) == 0) layout.groups.insert(layout.groups.end(), kind.parts, kind.mask);
      layout.places[kind.caches[n]] = {static_cast<int>(layout.groups.size()) - kind.parts, kind.parts,
                                       n % layout.planes};
    }
  }
  return layout;
}

CacheLayout lay_out_stage(CacheLayout whole, std::span<const KvCache> all, std::span<const KvCache> own,
                          const DeviceCosts& costs) {
  const std::vector<Kind> all_kinds = kinds_of(all, costs);
  std::vector<CacheLayout::Place> places(own.size());
  int planes = 0;
  for (const Kind& kind : kinds_of(own, costs)) {
    const auto same = std::ranges::find_if(
        all_kinds, [&](const Kind& other) { return other.mask == kind.mask && other.layer_bytes == kind.layer_bytes; });
    const CacheLayout::Place first = whole.places[same->caches.front()];
    const int runs = (whole.places[same->caches.back()].group - first.group) / first.parts + 1;
    for (int n = 0; n < std::ssize(kind.caches); ++n) {
      places[kind.caches[n]] = {first.group + n % runs * first.parts, first.parts, n / runs};
    }
    planes = std::gcd(planes, static_cast<int>(ceil_div(std::ssize(kind.caches), runs)));
  }
  whole.planes = std::max(planes, 1);
  for (CacheLayout::Place& place : places) place.plane %= whole.planes;
  whole.places = std::move(places);
  return whole;
}

PoolShape CacheLayout::place(std::span<KvCache> caches, const DeviceCosts& costs, int pages,
                             const StateShape& state) const {
  PoolShape pool{pages, planes, int64_t{state.block_bytes} * (caches.empty() ? kBlocksInBarePage : 1)};
  std::map<std::pair<int, int>, int64_t> slot_ends;
  for (size_t index = 0; index < caches.size(); ++index) {
    KvCache& cache = caches[index];
    cache.group = places[index].group;
    cache.parts = places[index].parts;
    cache.plane = places[index].plane;
    int64_t& end = slot_ends[{cache.group, cache.plane}];
    cache.offset = end;
    end += costs.page_bytes(cache) / cache.kv_heads * cache.part_heads();
    pool.slot_bytes = std::max(pool.slot_bytes, end);
  }
  // A stage's share of the state need not match its share of the attention.
  const int64_t slot_blocks = state_pages == 0 ? 0 : ceil_div(state.blocks, int64_t{state_pages} * planes);
  if (tables() != 0) pool.slot_bytes = std::max({pool.slot_bytes, slot_blocks * state.block_bytes, kMinSlotBytes});
  return pool;
}

int64_t CacheLayout::pages_held(int64_t length, int64_t step_tokens) const {
  const int64_t all = ceil_div(length, kPageTokens);
  int64_t pages = state_pages;
  for (const Mask& mask : groups) {
    // A window need not start on a page's border.
    const int64_t window = ceil_div(mask.span - 1 + lookback + step_tokens, kPageTokens) + 1;
    pages += mask.span == 0 ? all : std::min(all, window);
  }
  return pages;
}

}  // namespace nibble
