#include "checkpoint/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <exception>
#include <functional>
#include <thread>

#include "base/log/log.h"
#include "base/strings.h"

namespace nibble::hub {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kMaxRedirects = 10;
constexpr int kAttempts = 8;
constexpr size_t kParallelRequests = 8;
constexpr size_t kMaxTextBytes = size_t{256} << 20;
constexpr long kReceiveBuffer = 512 << 10;
constexpr milliseconds kFirstPause{250};
constexpr seconds kMaxPause{300};  // the window of the Hub's rate limits

using Receiver = std::function<bool(const Reply& reply, std::string_view bytes)>;  // false: that is enough

int64_t leading_number(std::string_view text) {
  int64_t value = -1;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return std::max<int64_t>(value, -1);
}

int64_t number_after(std::string_view text, std::string_view mark) {
  const size_t found = text.find(mark);
  return found == std::string_view::npos ? -1 : leading_number(text.substr(found + mark.size()));
}

class Url {
 public:
  explicit Url(const std::string& text) { move_to(text); }

  // `text` may be relative. It is never shown: addresses hold passwords and signatures.
  void move_to(const std::string& text) {
    const bool parsed = curl_url_set(url_.get(), CURLUPART_URL, text.c_str(), 0) == CURLUE_OK;
    if (!parsed || (part(CURLUPART_SCHEME) != "http" && part(CURLUPART_SCHEME) != "https")) {
      fail("HF_ENDPOINT, or a redirect from it, is not a valid HTTP address");
    }
  }

  std::string text() const { return part(CURLUPART_URL); }

  std::string origin() const {
    const std::string port = part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
    return lower_case(part(CURLUPART_SCHEME) + "://" + part(CURLUPART_HOST) + (port.empty() ? "" : ":" + port));
  }

 private:
  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* value = nullptr;
    curl_url_get(url_.get(), which, &value, flags);
    const std::unique_ptr<char, void (*)(void*)> owner(value, curl_free);
    return value != nullptr ? value : "";
  }

  std::unique_ptr<CURLU, void (*)(CURLU*)> url_{curl_url(), curl_url_cleanup};
};

// The state of one exchange, as libcurl's callbacks see it.
struct Exchange {
  const Receiver& receive;
  const std::atomic<bool>& cancelled;
  Reply reply;
  bool satisfied = false;
  std::exception_ptr failure;  // an exception must not pass through C
};

size_t on_header(char* data, size_t /*one*/, size_t size, Exchange* exchange) {
  const std::string_view line(data, size);
  const size_t colon = line.find(':');
  if (line.starts_with("HTTP/")) {
    exchange->reply = {.status = number_after(line, " ")};
  } else if (colon != std::string_view::npos) {
    exchange->reply.headers[lower_case(line.substr(0, colon))] = trim(line.substr(colon + 1));
  }
  return size;
}

size_t on_body(char* data, size_t /*one*/, size_t size, Exchange* exchange) {
  if (exchange->reply.status / 100 != 2) return size;
  try {
    exchange->satisfied = !exchange->receive(exchange->reply, {data, size});
  } catch (...) {
    exchange->failure = std::current_exception();
  }
  return exchange->satisfied || exchange->failure ? 0 : size;
}

int on_progress(Exchange* exchange, curl_off_t /*expected*/, curl_off_t /*received*/, curl_off_t /*to_send*/,
                curl_off_t /*sent*/) {
  return exchange->cancelled ? 1 : 0;
}

void set_callbacks(CURL* curl, Exchange& exchange) {
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
}

void set_transport(CURL* curl, const std::string& url, const Settings& settings, seconds timeout) {
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "nibble");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kReceiveBuffer);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, static_cast<long>(timeout.count()));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(timeout.count()));
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  if (!settings.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, settings.ca_file.c_str());
  if (!settings.ca_folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, settings.ca_folder.c_str());
  if (!settings.http_proxy.empty() && url.starts_with("http://")) {
    curl_easy_setopt(curl, CURLOPT_PROXY, settings.http_proxy.c_str());
  }
}

[[noreturn]] void fail_transport(CURLcode code, const std::string& origin, std::string_view detail) {
  const std::string message =
      fmt::format("cannot reach {}: {}", origin, printable(detail.empty() ? curl_easy_strerror(code) : detail));
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    fail("{}. SSL_CERT_FILE or REQUESTS_CA_BUNDLE names the certificates to trust", message);
  }
  throw Interruption(message);
}

bool is_passing(long status) {
  return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

seconds requested_pause(const Reply& reply) {
  const int64_t reset = reply.status == 429 ? number_after(reply.header("ratelimit"), "t=") : -1;
  return std::min(seconds(std::max<int64_t>({reply.number("retry-after"), reset, 0})), kMaxPause);
}

}  // namespace

std::string Reply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

int64_t Reply::number(const std::string& name) const { return leading_number(header(name)); }

std::string percent_encode(std::string_view path) {
  std::string encoded;
  for (const char letter : path) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool plain =
        (byte < 0x80 && std::isalnum(byte) != 0) || std::string_view("-._~/").find(letter) != std::string_view::npos;
    encoded += plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

struct HttpClient::Request {
  seconds timeout;
  std::string range;
  Receiver receive;                            // empty for HEAD
  std::function<bool(const Reply&)> suffices;  // may end the redirects early
};

HttpClient::HttpClient(Settings settings) : settings_(std::move(settings)) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) fail("cannot start libcurl: {}", curl_easy_strerror(started));
  origin_ = Url(settings_.endpoint).origin();
}

HttpClient::Handle HttpClient::take_handle() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) return {curl_easy_init(), curl_easy_cleanup};
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  return handle;
}

Reply HttpClient::send(const std::string& url, const Request& request) {
  const std::string origin = Url(url).origin();
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  if (origin == origin_ && !settings_.token.empty()) {
    curl_slist_append(headers.get(), ("Authorization: Bearer " + settings_.token).c_str());
  }
  Exchange exchange{.receive = request.receive, .cancelled = cancelled_};
  std::array<char, CURL_ERROR_SIZE> detail{};

  const Handle handle = take_handle();
  CURL* curl = handle.get();
  set_transport(curl, url, settings_, request.timeout);
  set_callbacks(curl, exchange);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.receive ? 0L : 1L);
  if (!request.range.empty()) curl_easy_setopt(curl, CURLOPT_RANGE, request.range.c_str());
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_reset(curl);
  {
    const std::lock_guard lock(mutex_);
    idle_.push_back(handle);
  }

  if (exchange.failure) std::rethrow_exception(exchange.failure);
  if (code != CURLE_OK && !exchange.satisfied) fail_transport(code, origin, detail.data());
  return exchange.reply;
}

Reply HttpClient::follow(std::string url, const Request& request) {
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Reply reply = send(url, request);
    if (reply.status / 100 == 2 || (reply.redirects() && request.suffices && request.suffices(reply))) return reply;
    Url next(url);
    if (!reply.redirects()) {
      const std::string reason = printable(reply.header("x-error-message"));
      throw Refusal(
          fmt::format("{} answered HTTP {}{}", next.origin(), reply.status, reason.empty() ? "" : ": " + reason),
          reply);
    }
    next.move_to(reply.header("location"));
    url = next.text();
  }
  fail("{} redirected more than {} times", origin_, kMaxRedirects);
}

// The count of failures starts anew whenever `progress` has moved.
void HttpClient::retry(int attempts, const int64_t& progress, FunctionRef<void()> attempt) const {
  for (int failures = 1;; ++failures) {
    const int64_t before = progress;
    std::string cause;
    milliseconds least_pause{0};
    try {
      attempt();
      return;
    } catch (const Refusal& refusal) {
      if (!is_passing(refusal.reply.status) || failures >= attempts) throw;
      cause = refusal.what();
      least_pause = requested_pause(refusal.reply);
    } catch (const Interruption& interruption) {
      if (progress != before) failures = 1;
      if (cancelled_ || failures >= attempts) throw;
      cause = interruption.what();
    }
    const milliseconds duration = std::max(least_pause, kFirstPause * (1 << (failures - 1)));
    log_warning("{}; trying again in {} s", cause, std::chrono::duration<double>(duration).count());
    pause(duration);
  }
}

void HttpClient::pause(milliseconds duration) const {
  constexpr milliseconds kStep{50};
  for (; duration.count() > 0 && !cancelled_; duration -= kStep) std::this_thread::sleep_for(kStep);
  if (cancelled_) fail("the download was cancelled");
}

Reply HttpClient::head(const std::string& url, FunctionRef<bool(const Reply&)> suffices) {
  Reply reply;
  retry(kAttempts, 0, [&] { reply = follow(url, {.timeout = settings_.metadata_timeout, .suffices = suffices}); });
  return reply;
}

std::string HttpClient::get_text(const std::string& url, int attempts) {
  std::string text;
  const auto append = [&](const Reply& /*reply*/, std::string_view bytes) {
    if (text.append(bytes).size() > kMaxTextBytes) fail("{} sent over {}", origin_, format_bytes(kMaxTextBytes));
    return true;
  };
  retry(attempts, 0, [&] {
    text.clear();
    follow(url, {.timeout = settings_.metadata_timeout, .receive = append});
  });
  return text;
}

int64_t HttpClient::get_range(const std::string& url, int64_t begin, int64_t end, Sink sink) {
  int64_t next = begin;
  int64_t file_size = -1;
  retry(kAttempts, next, [&] {
    if (next == end) return;
    int64_t position = -1;  // in the file, of the next byte to arrive
    const auto deliver = [&](const Reply& reply, std::string_view bytes) {
      if (position < 0) position = reply.status == 206 ? number_after(reply.header("content-range"), " ") : 0;
      if (position < 0 || position > next) fail("{} sent a range that was not asked for", origin_);
      const auto size = static_cast<int64_t>(bytes.size());
      const std::string_view wanted = bytes.substr(std::min(next - position, size), end - next);
      if (!wanted.empty()) sink(wanted);
      next += static_cast<int64_t>(wanted.size());
      position += size;
      return position <= end;
    };
    const std::string range = fmt::format("{}-{}", next, end == kToTheEnd ? "" : std::to_string(end - 1));
    const Reply reply =
        follow(url, {.timeout = settings_.download_timeout, .range = range == "0-" ? "" : range, .receive = deliver});
    file_size = reply.status == 206 ? number_after(reply.header("content-range"), "/") : reply.number("content-length");
    if (next < std::min(end, file_size)) throw Interruption(origin_ + " sent less than was asked for");
  });
  return file_size;
}

void HttpClient::in_parallel(size_t count, FunctionRef<void(size_t index)> task) {
  std::atomic<size_t> next = 0;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (size_t index = next++; index < count && !cancelled_; index = next++) task(index);
    } catch (...) {
      if (!cancelled_.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> workers(std::min(count, kParallelRequests));
    for (std::jthread& worker : workers) worker = std::jthread(work);
  }
  cancelled_ = false;
  if (failure) std::rethrow_exception(failure);
}

}  // namespace nibble::hub
