#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>

namespace nibble {

// Keeps the values that were used last, up to so many bytes. Whoever holds one keeps it alive beyond that.
template <class Key, class Value>
class LruCache {
 public:
  using Pointer = std::shared_ptr<const Value>;

  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // Null if there is none.
  Pointer find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return found->second->value;
  }

  void add(const Key& key, Pointer value, size_t bytes) {
    if (bytes > capacity_ || index_.contains(key)) return;
    for (; bytes_ + bytes > capacity_; entries_.pop_front()) {
      bytes_ -= entries_.front().bytes;
      index_.erase(entries_.front().key);
    }
    index_[key] = entries_.insert(entries_.end(), {key, std::move(value), bytes});
    bytes_ += bytes;
  }

 private:
  struct Entry {
    Key key;
    Pointer value;
    size_t bytes = 0;
  };

  size_t capacity_;
  size_t bytes_ = 0;
  std::list<Entry> entries_;  // the oldest first
  std::map<Key, typename std::list<Entry>::iterator> index_;
};

}  // namespace nibble
