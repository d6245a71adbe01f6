#pragma once

#include <string_view>

#include "base/json.h"

namespace nibble {

// Adding a key to an ordered object takes time in proportion to its size.
inline constexpr int kMaxKeysInObject = 4096;
// Each takes far more memory than its text.
inline constexpr int kMaxStringsAndContainers = 1'000'000;

// parse_json, for text that anyone may have written.
Json parse_client_json(std::string_view text, std::string_view source);

}  // namespace nibble
