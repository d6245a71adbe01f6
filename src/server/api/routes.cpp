#include "server/api/routes.h"

#include <array>

#include "base/strings.h"

namespace nibble {
namespace {

HttpResponse health(const ServerStatus& status) {
  return {status.api.model.generator.healthy() ? 200 : 503, "", "text/plain"};
}

HttpResponse version(const ServerStatus& /*status*/) { return {200, to_json_text({{"version", NIBBLE_VERSION}})}; }

HttpResponse metrics(const ServerStatus& status) {
  return {200, status.metrics.scrape(), "text/plain; version=0.0.4; charset=utf-8"};
}

HttpResponse load(const ServerStatus& status) { return {200, to_json_text({{"server_load", status.open_requests}})}; }

Json describe_model(const ServerStatus& status, const std::string& name) {
  return {{"id", name},
          {"object", "model"},
          {"created", status.started},
          {"owned_by", "nibble"},
          {"root", status.api.options.model_root},
          {"parent", nullptr},
          {"max_model_len", status.api.model.generator.max_context()},
          {"permission", Json::array()}};
}

HttpResponse models(const ServerStatus& status) {
  Json body = {{"object", "list"}};
  for (const std::string& name : status.api.options.model_names) body["data"].push_back(describe_model(status, name));
  return {200, to_json_text(body)};
}

constexpr std::string_view kModelPath = "/v1/models/";

HttpResponse model(const ServerStatus& status) {
  const std::string_view escaped = status.path.substr(status.path.find(kModelPath) + kModelPath.size());
  const std::string name = replace_all(escaped, "%2F", "/");
  status.api.check_model_name(Fields(Json{{"model", name}}));
  return {200, to_json_text(describe_model(status, name))};
}

constexpr auto kRoutes = std::to_array<Route>({
    {"GET", "/health", Access::open, health},
    {"GET", "/ping", Access::open, health},
    {"POST", "/ping", Access::open, health},
    {"GET", "/version", Access::open, version},
    {"GET", "/metrics", Access::open, metrics},
    {"GET", "/load", Access::key, load},
    {"GET", "/v1/models", Access::key, models},
    {"GET", kModelPath, Access::key, model},
    {"POST", "/v1/responses", Access::key, responses, responses_error},
    {"POST", "/v1/messages", Access::key, messages, anthropic_error},
    {"POST", "/v1/messages/count_tokens", Access::key, count_message_tokens, anthropic_error},
    {"POST", "/v1/chat/completions", Access::key, chat_completions},
    {"POST", "/v1/completions", Access::key, completions},
    {"POST", "/tokenize", Access::key, tokenize},
    {"POST", "/detokenize", Access::key, detokenize},
});

}  // namespace

std::span<const Route> routes() { return kRoutes; }

}  // namespace nibble
