#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/requests/memory_budget.h"
#include "server/http/http_error.h"

namespace nibble {

inline constexpr size_t kMaxHeaderBytes = size_t{32} << 10;
inline constexpr size_t kMaxHeaders = 256;
inline constexpr size_t kMaxBodyBytes = size_t{32} << 20;
inline constexpr size_t kMaxUnsentStreamBytes = size_t{16} << 20;
inline constexpr size_t kMaxConnections = 8192;
inline constexpr size_t kMaxRequestIdBytes = 256;

using Clock = std::chrono::steady_clock;
using Task = std::function<void()>;
using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

inline double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

struct HttpRequest {
  std::string method;
  std::string path;     // without the query
  HttpHeaders headers;  // names in lower case
  std::string peer;
  Clock::time_point arrival;
  std::string id;             // its X-Request-Id, or one of ours
  HttpHeaders reply_headers;  // for whatever response it gets

  // Empty if absent.
  std::string_view header(std::string_view name) const {
    for (const auto& [key, value] : headers) {
      if (key == name) return value;
    }
    return {};
  }
};

// nginx's status for a request whose connection ended before its response did.
inline constexpr int kAbandoned = 499;

// What became of a request, for the access log.
struct Outcome {
  int status = 0;      // that of its error, if a stream ended in one
  std::string reason;  // for a refusal, a failure or an abandoned request
  // The rest is set once an engine has it.
  std::string model;
  std::string response_id;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  std::optional<double> queue_seconds;
  std::optional<double> first_token_seconds;
  std::string_view finish_reason;  // of the last choice to end
};

using HttpBody = std::shared_ptr<const LeasedText>;

// True once a client has gone. Any thread may read it, or set it to have the connection closed, which takes no memory.
using GoneFlag = std::shared_ptr<std::atomic<bool>>;

// For work whose failure leaves no way to answer its client.
void disconnect_on_failure(std::atomic<bool>& gone, const auto& work) {
  try {
    work();
  } catch (const std::exception&) {
    gone = true;
  }
}

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  HttpHeaders headers;
  std::string reason;  // of a failure, for the log
};

// The way back to one client, for one response or one stream of events. Only the event loop's thread may use it. Once
// the client has gone, its calls do nothing.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void respond(HttpResponse response) = 0;
  virtual void fail(const HttpError& error) = 0;
  virtual void begin_stream() = 0;
  virtual void send(std::string_view events) = 0;
  virtual void end_stream() = 0;

  // It is logged when the response ends or the client goes, so it must be kept up to date.
  virtual Outcome& outcome() = 0;

  virtual const GoneFlag& gone() const = 0;
  // Runs on the event loop if the client goes before the response is complete.
  virtual void on_abort(Task task) = 0;
};

// Called on the event loop's thread.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Sees the head of a request, and may answer or throw before its body is read.
  virtual std::optional<HttpResponse> screen(HttpRequest& request) = 0;
  virtual void handle(const HttpRequest& request, HttpBody body, std::shared_ptr<Exchange> exchange) = 0;
  virtual std::string error_body(const HttpRequest& request, const HttpError& error) const = 0;
  // Once for each request, however it ends.
  virtual void finished(const HttpRequest& request, const Outcome& outcome) = 0;

  // A few times a second. False ends the server, after a moment for health checks to see it.
  virtual bool tick() = 0;
  // The server is about to end, and open exchanges must be answered now.
  virtual void abandon() = 0;
};

}  // namespace nibble
