#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

struct BridgeMatcher;
struct BridgeVocabulary;

namespace nibble {

// Bytes that its holders may have between them. What it has given out counts against its parent too, until it is
// destroyed. Any thread may use it.
class MemoryQuota {
 public:
  explicit MemoryQuota(int64_t limit, std::shared_ptr<MemoryQuota> parent = nullptr)
      : limit_(limit), parent_(std::move(parent)) {}
  ~MemoryQuota();

  // Gives the quota that has no room, or null if the bytes were taken. A negative count gives bytes back.
  const MemoryQuota* take(int64_t bytes);
  int64_t used() const { return used_; }
  int64_t limit() const { return limit_; }
  bool is_root() const { return parent_ == nullptr; }

 private:
  int64_t limit_;
  std::shared_ptr<MemoryQuota> parent_;
  std::atomic<int64_t> used_ = 0;
};

// Processor time that may still be spent. Any thread may use it.
class TimeQuota {
 public:
  using Duration = std::chrono::nanoseconds;

  explicit TimeQuota(Duration limit) : limit_(limit), left_(limit.count()) {}

  Duration left() const { return Duration(left_); }
  void spend(Duration time) { left_ -= time.count(); }
  // What is not needed is not saved up.
  void refill(Duration time) { left_ += std::min(time, limit_ - left()).count(); }

 private:
  Duration limit_;
  std::atomic<int64_t> left_;
};

// llguidance's parser for one output. Its own limits leave many ways for a small grammar to take any amount of memory
// or time, so every allocation is metered, and a call that goes past a quota throws an Error.
class Matcher {
 public:
  // `grammars` is llguidance's JSON list.
  Matcher(const BridgeVocabulary* vocabulary, std::string_view grammars, std::shared_ptr<MemoryQuota> memory,
          TimeQuota& time);
  // The copy shares no lock with `original`.
  Matcher(const Matcher& original, std::shared_ptr<MemoryQuota> memory, TimeQuota& time);

  // Takes the tokens, and gives a bit for each that may come next.
  std::vector<uint32_t> advance(std::span<const int32_t> tokens, TimeQuota& time);
  int64_t bytes() const { return memory_.used(); }
  // Whether memory ran out in the middle of a copy, after which no more can be made.
  bool poisoned() const { return poisoned_; }

 private:
  MemoryQuota memory_;
  std::shared_ptr<BridgeMatcher> handle_;
  mutable std::atomic<bool> poisoned_ = false;
};

}  // namespace nibble
