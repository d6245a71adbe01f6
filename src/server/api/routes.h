#pragma once

#include <cstdint>
#include <ctime>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "server/api/api.h"
#include "server/api/openai_response.h"
#include "server/metrics.h"

namespace nibble {

struct ServerStatus {
  const ApiContext& api;
  Metrics& metrics;
  size_t open_requests;
  std::time_t started;
  std::string_view path;
};

// The kinds of handler. A report takes no body and runs on the event loop. The other two read JSON on a worker's
// thread.
using Report = HttpResponse(const ServerStatus& status);
using Query = void(const ApiContext& api, const Fields& fields, JsonWriter& response);
using Generate = Job(const ApiContext& api, const HttpRequest& http, const Fields& fields);

Generate chat_completions;
Generate completions;
Generate messages;
Generate responses;
Query count_message_tokens;
Query tokenize;
Query detokenize;

std::string anthropic_error(const HttpError& error);
std::string responses_error(const HttpError& error);

// Whether --api-key guards a route.
enum class Access : uint8_t { key, open };

struct Route {
  std::string_view method;
  std::string_view path;  // with a slash at its end, any path below it
  Access access;
  std::variant<Report*, Query*, Generate*> handler;
  std::string (*error_body)(const HttpError& error) = openai_error;
};

std::span<const Route> routes();

}  // namespace nibble
