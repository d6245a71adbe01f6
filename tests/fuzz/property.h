#pragma once

#include <cstdio>
#include <cstdlib>

// libFuzzer keeps the input that aborts.
inline void require(bool holds, const char* property) {
  if (holds) return;
  std::fputs("This does not hold: ", stderr);
  std::fputs(property, stderr);
  std::fputc('\n', stderr);
  std::abort();
}
