#include "server/access_log.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/log/structured_log.h"

namespace nibble {
namespace {

int64_t milliseconds(double seconds) { return std::llround(1000 * seconds); }

}  // namespace

void log_access(const HttpRequest& request, const Outcome& outcome) {
  // Both are empty if the request was not HTTP.
  const std::string method = request.method.empty() ? "-" : printable(request.method, 20);
  const std::string path = request.path.empty() ? "-" : printable(request.path, 100);
  Json fields = Json::object();
  if (!request.id.empty()) fields["id"] = request.id;
  if (!outcome.model.empty()) {
    if (!outcome.response_id.ends_with(request.id)) fields["response_id"] = outcome.response_id;
    fields["model"] = outcome.model;
    fields["prompt_tokens"] = outcome.prompt_tokens;
    fields["cached_tokens"] = outcome.cached_tokens;
    fields["completion_tokens"] = outcome.completion_tokens;
  }
  if (!outcome.finish_reason.empty()) fields["finish_reason"] = outcome.finish_reason;
  if (outcome.queue_seconds) fields["queue_ms"] = milliseconds(*outcome.queue_seconds);
  if (outcome.first_token_seconds) fields["ttft_ms"] = milliseconds(*outcome.first_token_seconds);
  fields["duration_ms"] = milliseconds(seconds_between(request.arrival, Clock::now()));
  if (!outcome.reason.empty()) fields["reason"] = printable(outcome.reason, 500);
  log_fields(outcome.status >= 500 ? LogLevel::warning : LogLevel::info,
             fmt::format("{} {} {} {}", request.peer, method, path, outcome.status),
             {{"peer", request.peer}, {"method", method}, {"path", path}, {"status", outcome.status}}, fields);
}

}  // namespace nibble
