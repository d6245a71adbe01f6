#pragma once

#include <cstdint>

namespace nibble {

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  bool empty() const { return count == 0; }
  bool holds(int64_t index) const { return index >= first && index < end(); }
  Range times(int64_t factor) const { return {first * factor, count * factor}; }

  bool operator==(const Range&) const = default;
};

// One of `parts` runs that cover `total` and differ in length by one at most, the longer ones first.
constexpr Range even_part(int64_t total, int64_t parts, int64_t part) {
  const int64_t longer = total % parts;
  return {part * (total / parts) + (part < longer ? part : longer), total / parts + (part < longer ? 1 : 0)};
}

}  // namespace nibble
