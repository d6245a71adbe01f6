#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace nibble {

// What a model could take of a device. Beyond the least, it is all cache.
struct MemoryRange {
  int64_t least = 0;
  int64_t most = 0;
};

// Divides a device between models, each of which fits alone. All get shares that fit together, if their least do.
// Otherwise each leaves room for as many of the smallest others as it can. What is spare is divided evenly.
std::vector<int64_t> share_memory(std::span<const MemoryRange> models, int64_t capacity);

}  // namespace nibble
