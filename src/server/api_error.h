#pragma once

#include <exception>
#include <string>
#include <utility>

#include "base/error.h"
#include "server/http/http.h"

namespace nibble {

// A refusal, with the request field that caused it if there is one.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string field = {}, std::string type = {})
      : Error(message), status_(status), field_(std::move(field)), type_(std::move(type)) {}

  int status() const { return status_; }
  // In vLLM's shape.
  HttpResponse response() const;

 private:
  int status_;
  std::string field_;
  std::string type_;
};

// Any other Error is the request's fault, and anything else is ours.
ApiError to_api_error(const std::exception& error);

template <class... Args>
[[noreturn]] void refuse(std::string field, fmt::format_string<Args...> format, Args&&... args) {
  throw ApiError(400, fmt::format(format, std::forward<Args>(args)...), std::move(field));
}

}  // namespace nibble
