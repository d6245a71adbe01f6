#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "server/api/api.h"
#include "server/api/response/openai_response.h"
#include "server/model_list.h"

namespace nibble {

struct ServerStatus {
  const ServerOptions& options;
  ModelList& models;
  size_t open_requests;
  std::time_t started;
  std::string_view path;
};

// The kinds of handler. A report takes no body and runs on the event loop. The others read JSON on a worker's thread.
// A change is to the list of models, and answers in plain text.
using Report = HttpResponse(const ServerStatus& status);
using Query = void(const ApiContext& api, const Fields& fields, JsonWriter& response);
using Generate = Job(const ApiContext& api, const HttpRequest& http, const Fields& fields);
using Change = std::string(ModelList& models, const Fields& fields);

Generate chat_completions;
Generate completions;
Generate embeddings;
Generate messages;
Generate rerank;
Generate responses;
Generate score;
Report load_plans;
Report openapi;
Report web_page;
Query count_message_tokens;
Query tokenize;
Query detokenize;
Change load_adapter;
Change unload_adapter;

std::string anthropic_error(const HttpError& error);
std::string responses_error(const HttpError& error);

// Whether --api-key guards a route.
enum class Access : uint8_t { key, open };

inline constexpr std::string_view kPagePath = "/";

struct Route {
  std::string_view method;
  std::string_view path;
  Access access;
  std::variant<Report*, Query*, Generate*, Change*> handler;
  std::string_view summary;
  // The main fields of its body, for /openapi.json: "name:type|type", with ! after the name of one that is required.
  std::string_view fields;
  std::optional<ModelTask> task;  // that its model must be made for
  std::string (*error_body)(const HttpError& error) = openai_error;

  // It then serves every path below it.
  bool is_folder() const { return path != kPagePath && path.ends_with('/'); }
  bool changes_models() const { return std::holds_alternative<Change*>(handler); }
  bool is_offered(const ServerOptions& options) const {
    return changes_models() ? options.adapter_routes : path != kPagePath || options.web_page;
  }
};

std::span<const Route> routes();

}  // namespace nibble
