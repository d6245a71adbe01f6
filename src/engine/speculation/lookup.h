#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "engine/cache/prefix_hash.h"

// Drafts without weights: what followed the same tokens before.
namespace nibble {

using SaltKey = PrefixKey;  // a keyed hash of a cache salt

struct Match {
  int length = 0;
  std::span<const int32_t> continuation;
};

// Hash chains over the n-grams of a text that only grows. The text is its owner's.
class TokenIndex {
 public:
  // Takes in the n-grams that a token now follows.
  void update(std::span<const int32_t> text, int gram);
  // The latest of the longest matches of the end of `query`, of those whose end is `allowed`.
  Match find(std::span<const int32_t> text, std::span<const int32_t> query, int longest,
             FunctionRef<bool(int)> allowed) const;

 private:
  size_t chain_of(std::span<const int32_t> text) const;

  int gram_ = 0;
  // Of the position after an n-gram. 0 ends a chain.
  std::vector<int32_t> latest_;
  std::vector<int32_t> earlier_;
};

// Finished replies, of which at least the latest half of `capacity` tokens is kept. Timing would tell a client what it
// finds here, so it finds only replies to requests with its own cache salt.
class ReplyCorpus {
 public:
  ReplyCorpus(int capacity, int gram) : capacity_(capacity), gram_(gram) {}

  void add(std::span<const int32_t> reply, const SaltKey& salt);
  // The continuation has at most `most` tokens, and is valid until the next add().
  Match find(std::span<const int32_t> query, int longest, int most, const SaltKey& salt) const;

 private:
  struct Reply {
    int end = 0;
    SaltKey salt{};
  };
  struct Generation {
    std::vector<int32_t> text;  // with a separator after each reply
    TokenIndex index;
    std::vector<Reply> replies;
  };

  int capacity_;
  int gram_;
  Generation newer_;
  Generation older_;
};

}  // namespace nibble
