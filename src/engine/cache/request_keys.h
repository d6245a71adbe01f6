#pragma once

#include <span>
#include <string>

#include "engine/cache/prefix_hash.h"
#include "engine/request.h"

// What, beside its tokens, decides whether a request may share a prefix.
namespace nibble {

// Its own salt, with its adapter.
std::string salt_of(const Request& request);

// Extends the key of the positions from `first` up to `end` by the images that start there, since those of one size
// have the same tokens.
PrefixKey extend_by_images(PrefixHasher& hasher, PrefixKey key, std::span<const PromptImage> images, int first,
                           int end);

}  // namespace nibble
