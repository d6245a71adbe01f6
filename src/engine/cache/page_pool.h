#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

namespace nibble {

// Stands for all the tokens up to the end of a page.
struct PrefixKey {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const PrefixKey&) const = default;
};

// The pages of one cache group. A page that nobody holds keeps its content until it is needed for another.
class PagePool {
 public:
  explicit PagePool(int size) : size_(size) {}

  int size() const { return size_; }
  int held() const { return held_; }
  int available() const { return size_ - held_; }

  // One must be available.
  int32_t allocate();
  void hold(int32_t page);
  void release(int32_t page);

  void publish(int32_t page, const PrefixKey& key);
  std::optional<int32_t> find(const PrefixKey& key) const;

 private:
  struct Page {
    int holders = 0;
    std::optional<PrefixKey> key;
    std::list<int32_t>::iterator place_in_idle;
  };
  struct KeyHash {
    size_t operator()(const PrefixKey& key) const { return key.low; }
  };

  int size_;
  int held_ = 0;
  std::vector<Page> pages_;  // grows on use, as a CPU's memory does
  std::vector<int32_t> blank_;
  std::list<int32_t> idle_;  // published, and longest unused first
  std::unordered_map<PrefixKey, int32_t, KeyHash> published_;
};

}  // namespace nibble
