#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "base/image.h"
#include "base/lru_cache.h"
#include "images/sources.h"
#include "models/image_rules.h"

namespace nibble {

struct ImageOptions {
  int max_images = 999;  // in a conversation
  MediaAccess access;
};

struct ProcessedImage {
  std::vector<Image> tiles;  // or the one image
  std::string text;          // in place of its placeholder

  size_t bytes() const;
};

// From a URL to what a tower and a tokenizer take. Any thread may use it.
class ImageProcessor {
 public:
  ImageProcessor(ImageRules rules, ImageOptions options) : rules_(std::move(rules)), options_(std::move(options)) {}

  const ImageRules& rules() const { return rules_; }
  const ImageOptions& options() const { return options_; }

  // A chat sends its images again with every turn, so the latest are kept, for those who have the same salt.
  // An Error says what is wrong with "it".
  std::shared_ptr<const ProcessedImage> process(std::string_view url, std::string_view salt) const;

 private:
  static constexpr size_t kCacheBytes = size_t{64} << 20;

  ImageRules rules_;
  ImageOptions options_;
  mutable std::mutex mutex_;
  mutable LruCache<ImageKey, ProcessedImage> cache_{kCacheBytes};
};

// Whether a model takes images.
struct ImageInput {
  std::shared_ptr<const ImageProcessor> processor;
  std::string why_not = "it has no vision tower";
};

}  // namespace nibble
