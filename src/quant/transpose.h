#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#include "base/numbers.h"

namespace nibble {

// Turns 32-bit words [lines, count] into [count, lines]. Strides are in bytes. Each word passes through `convert`,
// which must also take a vector of them.
template <class Convert = std::identity>
void transpose_words(const std::byte* from, int64_t from_stride, int64_t lines, int64_t count, std::byte* to,
                     int64_t to_stride, const Convert& convert = {}) {
  using Four = uint32_t __attribute__((vector_size(16)));
  constexpr int64_t kRun = 16;  // fills whole cache lines of `to`
  const auto source = [=](int64_t line, int64_t index) { return from + line * from_stride + 4 * index; };
  const auto put = [=](int64_t line, int64_t index, auto words) {
    words = convert(words);
    std::memcpy(to + index * to_stride + 4 * line, &words, sizeof(words));
  };
  const int64_t whole_lines = lines / kRun * kRun;
  const int64_t whole_count = count / 4 * 4;
  for (int64_t run = 0; run < whole_lines; run += kRun) {
    for (int64_t index = 0; index < whole_count; index += 4) {
      for (int64_t line = run; line < run + kRun; line += 4) {
        // Lines that lie far apart are more than the hardware follows.
        __builtin_prefetch(source(std::min(line + kRun + index / 4 % 4, lines - 1), index / 16 * 16));
        const auto a = load_unaligned<Four>(source(line, index));
        const auto b = load_unaligned<Four>(source(line + 1, index));
        const auto c = load_unaligned<Four>(source(line + 2, index));
        const auto d = load_unaligned<Four>(source(line + 3, index));
        const Four low_ab = __builtin_shufflevector(a, b, 0, 4, 1, 5);
        const Four low_cd = __builtin_shufflevector(c, d, 0, 4, 1, 5);
        const Four high_ab = __builtin_shufflevector(a, b, 2, 6, 3, 7);
        const Four high_cd = __builtin_shufflevector(c, d, 2, 6, 3, 7);
        put(line, index, __builtin_shufflevector(low_ab, low_cd, 0, 1, 4, 5));
        put(line, index + 1, __builtin_shufflevector(low_ab, low_cd, 2, 3, 6, 7));
        put(line, index + 2, __builtin_shufflevector(high_ab, high_cd, 0, 1, 4, 5));
        put(line, index + 3, __builtin_shufflevector(high_ab, high_cd, 2, 3, 6, 7));
      }
    }
  }
  for (int64_t line = whole_count == count ? whole_lines : 0; line < lines; ++line) {
    for (int64_t index = line < whole_lines ? whole_count : 0; index < count; ++index) {
      put(line, index, load_unaligned<uint32_t>(source(line, index)));
    }
  }
}

}  // namespace nibble
