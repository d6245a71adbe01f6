#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace nibble {

// A failure that the user can act on. The message says where, what was found, what was expected and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

// The command line itself is at fault. The exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail_usage(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

// Text from a file or a client, made safe for one line of a terminal or log: control characters are escaped and
// anything past `limit` bytes is cut.
std::string printable(std::string_view text, size_t limit = 300);

// "1 layer", "2 layers"
std::string counted(int64_t count, std::string_view noun);

// "1.5 GiB"
std::string format_bytes(int64_t bytes);

}  // namespace nibble
