#pragma once

#include <exception>
#include <string>
#include <utility>

#include "text/request_error.h"

namespace nibble {

// A refusal or a failure with its status. The route's API decides what the body looks like.
class HttpError : public RequestError {
 public:
  HttpError(int status, const std::string& message, std::string field = {})
      : RequestError(message, std::move(field)), status_(status) {}

  // The body could not be read as a JSON object at all.
  static HttpError unreadable_body(const std::string& message) {
    HttpError error(400, message);
    error.unreadable_body_ = true;
    return error;
  }

  explicit HttpError(const ContextOverflow& overflow) : RequestError(overflow), status_(400), context_overflow_(true) {}

  int status() const { return status_; }
  bool is_unreadable_body() const { return unreadable_body_; }
  bool is_context_overflow() const { return context_overflow_; }

 private:
  int status_;
  bool unreadable_body_ = false;
  bool context_overflow_ = false;
};

// Any other Error is the request's fault, and anything else is ours. If the memory budget ran out, what the request had
// already leased decides whether trying again could help.
HttpError to_http_error(const std::exception& error, size_t leased_bytes = 0);

}  // namespace nibble
