#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/function_ref.h"
#include "checkpoint/hub/settings.h"

namespace nibble::hub {

struct Reply {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name

  std::string header(const std::string& name) const;  // empty if absent
  int64_t number(const std::string& name) const;      // -1 if absent or malformed
  bool redirects() const { return status / 100 == 3 && headers.contains("location"); }
};

// The server answered, and said no.
class Refusal : public Error {
 public:
  Refusal(const std::string& message, Reply refusing) : Error(message), reply(std::move(refusing)) {}
  Reply reply;
};

// No whole answer came, and another attempt may get one.
class Interruption : public Error {
 public:
  using Error::Error;
};

inline constexpr int64_t kToTheEnd = std::numeric_limits<int64_t>::max();

// Leaves slashes as they are.
std::string percent_encode(std::string_view path);

// Requests that follow redirects and outlast passing faults. The token goes to the endpoint's own scheme, host and
// port, and nowhere else. Any number of threads may use one client.
class HttpClient {
 public:
  using Sink = FunctionRef<void(std::string_view bytes)>;

  explicit HttpClient(Settings settings);

  const Settings& settings() const { return settings_; }
  const std::string& origin() const { return origin_; }  // the endpoint with no password or path, for messages

  // The first reply that `suffices`, or else the one at the end of the redirects.
  Reply head(const std::string& url, FunctionRef<bool(const Reply&)> suffices);

  std::string get_text(const std::string& url, int attempts);

  // Passes each byte from `begin` up to `end`, or to the end of the file, exactly once, whether or not the server
  // honours ranges. Returns the size of the whole file, or -1 if the server did not give it.
  int64_t get_range(const std::string& url, int64_t begin, int64_t end, Sink sink);

  // Runs a few tasks at a time. The first to throw cancels the others' requests, and its exception is rethrown.
  void in_parallel(size_t count, FunctionRef<void(size_t index)> task);

  // Sleeps, unless or until the requests are cancelled, which throws.
  void pause(std::chrono::milliseconds duration) const;

 private:
  struct Request;
  using Handle = std::shared_ptr<void>;

  Handle take_handle();
  Reply send(const std::string& url, const Request& request);
  Reply follow(std::string url, const Request& request);
  void retry(int attempts, const int64_t& progress, FunctionRef<void()> attempt) const;

  Settings settings_;
  std::string origin_;
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::vector<Handle> idle_;  // these keep their connections open
};

}  // namespace nibble::hub
