#pragma once

#include <functional>
#include <vector>

#include "base/lru_cache.h"
#include "engine/scheduler.h"

namespace nibble {

// Gives a row of the model's width for each of an image's tokens.
using ImageEncoder = std::function<std::vector<float>(const Image&)>;

// Brings images into steps. One goes through the tower only when a step has some of its tokens, and not again while
// its embeddings are among the latest.
class ImageFeeder {
 public:
  ImageFeeder(ImageEncoder encode, const TowerMemory& tower) : encode_(std::move(encode)), tower_(tower) {}

  void feed(Batch& batch);
  // Once its step has been sent. Fresh memory for each would cost more than copying into it.
  void reclaim(Step& step);
  int64_t encoded() const { return encoded_; }

 private:
  using Cache = LruCache<ImageKey, std::vector<float>>;
  static constexpr size_t kCacheBytes = size_t{256} << 20;

  Cache::Pointer embeddings_of(const Image& image);

  ImageEncoder encode_;
  TowerMemory tower_;
  Cache cache_{kCacheBytes};
  std::vector<float> spare_values_;
  int64_t encoded_ = 0;
};

}  // namespace nibble
