#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/cache/prefix_hash.h"

namespace nibble {

// What a full page holds.
struct PageKey {
  PrefixKey prefix{};
  size_t group = 0;

  bool operator==(const PageKey&) const = default;
};

class HostCache;

// All the pages, for every cache group. One that nobody holds keeps its content until it is needed for another.
class PagePool {
 public:
  explicit PagePool(int size, HostCache* host = nullptr) : size_(size), host_(host) {}

  int size() const { return size_; }
  int held() const { return held_; }
  int available() const { return size_ - held_; }
  int holders(int32_t page) const { return pages_[page].holders; }

  // One must be available.
  int32_t allocate();
  void hold(int32_t page);
  void release(int32_t page);

  void publish(int32_t page, const PageKey& key);
  // Unless it is held, or already gone.
  void forget(const PageKey& key);
  std::optional<int32_t> find(const PageKey& key) const;
  // Here, or in host memory.
  bool can_load(const PageKey& key) const;

 private:
  struct Page {
    int holders = 0;
    std::optional<PageKey> key;
    std::list<int32_t>::iterator place_in_idle;
  };
  struct KeyHash {
    size_t operator()(const PageKey& key) const { return key.prefix[0] + key.group; }
  };

  int size_;
  HostCache* host_;  // or none
  int held_ = 0;
  std::vector<Page> pages_;  // grows on use, as a CPU's memory does
  std::vector<int32_t> blank_;
  std::list<int32_t> idle_;  // published, and longest unused first
  std::unordered_map<PageKey, int32_t, KeyHash> published_;
};

}  // namespace nibble
