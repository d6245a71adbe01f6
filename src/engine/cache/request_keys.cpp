#include "engine/cache/request_keys.h"

#include "engine/images/image_layout.h"
#include "plan/adapters/adapter.h"

namespace nibble {

std::string salt_of(const Request& request) {
  return fmt::format("{}:{}", request.adapter ? request.adapter->id() : 0, request.cache_salt);
}

PrefixKey extend_by_images(PrefixHasher& hasher, PrefixKey key, std::span<const PromptImage> images, int first,
                           int end) {
  for (const auto& [position, image] : images_within(images, first, end)) {
    if (position < first) continue;
    key = hasher.extend(key, std::as_bytes(std::span(&position, 1)));
    key = hasher.extend(key, std::as_bytes(std::span(image->key)));
  }
  return key;
}

}  // namespace nibble
