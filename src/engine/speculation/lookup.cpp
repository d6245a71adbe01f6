#include "engine/speculation/lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/numbers.h"

namespace nibble {
namespace {

constexpr int kMaxCandidates = 64;  // bounds the time that a text of repeats can take
constexpr int32_t kSeparator = -1;

}  // namespace

size_t TokenIndex::chain_of(std::span<const int32_t> text) const {
  uint64_t hash = 0;
  for (const int32_t token : text.last(gram_)) hash = mix_bits(hash + static_cast<uint64_t>(token));
  return hash & (latest_.size() - 1);
}

void TokenIndex::update(std::span<const int32_t> text, int gram) {
  gram_ = gram;
  if (text.size() > 2 * latest_.size()) {
    latest_.assign(std::bit_ceil(2 * text.size()), 0);
    earlier_.clear();
  }
  for (auto end = static_cast<int32_t>(earlier_.size()); end < std::ssize(text); ++end) {
    earlier_.push_back(end < gram ? 0 : std::exchange(latest_[chain_of(text.first(end))], end));
  }
}

Match TokenIndex::find(std::span<const int32_t> text, std::span<const int32_t> query, int longest,
                       FunctionRef<bool(int)> allowed) const {
  Match best;
  if (latest_.empty() || std::ssize(query) < gram_) return best;
  query = query.last(std::min<size_t>(longest, query.size()));
  int end = latest_[chain_of(query)];
  for (int tried = 0; end != 0 && tried < kMaxCandidates && best.length < std::ssize(query);
       ++tried, end = earlier_[end]) {
    const std::span<const int32_t> before = text.first(end);
    const auto length = static_cast<int>(
        std::mismatch(query.rbegin(), query.rend(), before.rbegin(), before.rend()).first - query.rbegin());
    if (length >= gram_ && length > best.length && allowed(end)) best = {length, text.subspan(end)};
  }
  return best;
}

void ReplyCorpus::add(std::span<const int32_t> reply, const SaltKey& salt) {
  if (std::ssize(reply) >= capacity_ / 2) return;
  if (std::ssize(newer_.text) + std::ssize(reply) >= capacity_ / 2) older_ = std::exchange(newer_, {});
  newer_.text.insert(newer_.text.end(), reply.begin(), reply.end());
  newer_.text.push_back(kSeparator);
  newer_.replies.push_back({static_cast<int>(newer_.text.size()), salt});
  newer_.index.update(newer_.text, gram_);
}

Match ReplyCorpus::find(std::span<const int32_t> query, int longest, int most, const SaltKey& salt) const {
  Match best;
  for (const Generation* generation : {&newer_, &older_}) {
    const Match match = generation->index.find(generation->text, query, longest, [&](int end) {
      return generation->text[end] != kSeparator &&
             std::ranges::upper_bound(generation->replies, end, {}, &Reply::end)->salt == salt;
    });
    if (match.length > best.length) best = match;
  }
  const auto next = best.continuation.first(std::min<size_t>(most, best.continuation.size()));
  return {best.length, {next.begin(), std::ranges::find(next, kSeparator)}};
}

}  // namespace nibble
