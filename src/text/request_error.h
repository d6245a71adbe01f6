#pragma once

#include <string>
#include <utility>

#include "base/error.h"

namespace nibble {

// A refusal, with the field of the request that caused it if there is one.
class RequestError : public Error {
 public:
  RequestError(const std::string& message, std::string field) : Error(message), field_(std::move(field)) {}

  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

// The prompt leaves no room for a reply. Agents shorten their history when they are told so.
class ContextOverflow : public RequestError {
 public:
  using RequestError::RequestError;
};

template <class... Args>
[[noreturn]] void refuse(std::string field, fmt::format_string<Args...> format, Args&&... args) {
  throw RequestError(fmt::format(format, std::forward<Args>(args)...), std::move(field));
}

}  // namespace nibble
