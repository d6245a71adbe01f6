#include "engine/replicas.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <tuple>

#include "engine/cache/request_keys.h"
#include "engine/engine.h"

namespace nibble {
namespace {

constexpr int kBlockTokens = 64;
// A replica is worth waiting for if it saves this part of a prompt. Less is only a common opening.
constexpr int kWorthwhilePart = 4;
// It is overloaded with more than so many times the sequences of the least loaded, and so many more.
constexpr int kMaxLoadRatio = 2;
constexpr int kLoadSlack = 4;

// Last first, so that a prefix is forgotten from its end.
void remember(PagePool& known, std::span<const PageKey> blocks) {
  for (const PageKey& block : std::views::reverse(blocks.first(std::min<size_t>(blocks.size(), known.size())))) {
    std::optional<int32_t> entry = known.find(block);
    if (entry) {
      known.hold(*entry);
    } else {
      known.publish(entry.emplace(known.allocate()), block);
    }
    known.release(*entry);
  }
}

}  // namespace

Replicas::Replicas(const std::vector<Replica>& replicas) {
  for (const Replica& replica : replicas) {
    members_.push_back({replica.generator, PagePool(static_cast<int>(replica.cached_tokens / kBlockTokens))});
  }
  if (replicas.front().cached_tokens != 0) hasher_.emplace();
}

int Replicas::max_context() const {
  int context = std::numeric_limits<int>::max();
  for (const Member& member : members_) context = std::min(context, member.generator->max_context());
  return context;
}

EngineStats Replicas::stats() const {
  EngineStats all{.loads = 0};
  for (const Member& member : members_) {
    const EngineStats own = member.generator->stats();
    all.add_totals(own);
    all.running += own.running;
    all.waiting += own.waiting;
    all.cache_usage += own.cache_usage / static_cast<double>(members_.size());
    all.prefill_length += own.prefill_length;
    all.prefill_left += own.prefill_left;
  }
  return all;
}

std::optional<EngineFailure> Replicas::failure() const {
  std::optional<EngineFailure> failure;
  bool any_left = false;
  for (const Member& member : members_) {
    failure = member.generator->failure();
    if (failure && failure->ends_process) return failure;
    any_left = any_left || !failure;
  }
  return any_left ? std::nullopt : failure;
}

std::vector<const Generator*> Replicas::replicas() const {
  std::vector<const Generator*> all(members_.size());
  std::ranges::transform(members_, all.begin(), &Member::generator);
  return all;
}

RequestId Replicas::submit(Request request, Listener listener) {
  check_request(request, *this);
  const std::scoped_lock lock(mutex_);
  const std::vector<PageKey> blocks = blocks_of(request);
  const size_t chosen = choose(blocks);
  Member& member = members_[chosen];
  remember(member.blocks, blocks);
  member.last_turn = ++turns_;
  return member.generator->submit(std::move(request), std::move(listener)) * members_.size() + chosen;
}

std::vector<PageKey> Replicas::blocks_of(const Request& request) {
  if (!hasher_) return {};
  std::vector<PageKey> blocks(request.prompt.size() / kBlockTokens);
  const std::string salt = salt_of(request);
  PrefixKey key = hasher_->extend({}, std::as_bytes(std::span(salt)));
  for (size_t block = 0; block < blocks.size(); ++block) {
    const auto first = static_cast<int>(block * kBlockTokens);
    key = hasher_->extend(key, std::as_bytes(std::span(request.prompt).subspan(first, kBlockTokens)));
    key = extend_by_images(*hasher_, key, request.images, first, first + kBlockTokens);
    blocks[block] = {key};
  }
  return blocks;
}

// If all have failed, one of them says so.
size_t Replicas::choose(const std::vector<PageKey>& blocks) const {
  struct Offer {
    size_t replica = 0;
    int load = 0;
    uint64_t last_turn = 0;
    int64_t blocks = 0;
  };
  std::vector<Offer> offers;
  for (size_t replica = 0; replica < members_.size(); ++replica) {
    const Member& member = members_[replica];
    if (!member.generator->healthy()) continue;
    const EngineStats stats = member.generator->stats();
    const auto unknown = std::ranges::find_if(blocks, [&](const PageKey& key) { return !member.blocks.find(key); });
    offers.push_back({replica, stats.running + stats.waiting, member.last_turn, unknown - blocks.begin()});
  }
  if (offers.empty()) return 0;
  std::ranges::sort(offers, {}, [](const Offer& offer) { return std::pair(offer.load, offer.last_turn); });
  const Offer idlest = offers.front();
  std::erase_if(offers, [&](const Offer& offer) { return offer.load > kMaxLoadRatio * idlest.load + kLoadSlack; });
  const Offer holder = *std::ranges::max_element(offers, {}, &Offer::blocks);
  const bool costs_nothing = holder.load == idlest.load && 2 * holder.blocks > std::ssize(blocks);
  return costs_nothing || kWorthwhilePart * (holder.blocks - idlest.blocks) >= std::ssize(blocks) ? holder.replica
                                                                                                  : idlest.replica;
}

}  // namespace nibble
