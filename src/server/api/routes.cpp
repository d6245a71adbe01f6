#include "server/api/routes.h"

#include <array>

#include "base/strings.h"

namespace nibble {
namespace {

HttpResponse health(const ServerStatus& status) {
  if (status.models.healthy()) return {.content_type = "text/plain"};
  return {.status = 503, .content_type = "text/plain", .reason = "an engine has failed"};
}

HttpResponse version(const ServerStatus& /*status*/) { return {200, to_json_text({{"version", NIBBLE_VERSION}})}; }

HttpResponse metrics(const ServerStatus& status) {
  return {200, status.models.scrape(), "text/plain; version=0.0.4; charset=utf-8"};
}

HttpResponse load(const ServerStatus& status) { return {200, to_json_text({{"server_load", status.open_requests}})}; }

Json describe_model(const ServerStatus& status, const ModelList::Choice& choice, const std::string& name) {
  const ServedModel& model = choice.entry->api.model;
  return {{"id", name},
          {"object", "model"},
          {"created", status.started},
          {"owned_by", "nibble"},
          {"root", choice.adapter ? choice.adapter->path : model.options.model_root},
          {"parent", choice.adapter ? Json(model.options.model_names.front()) : Json()},
          {"max_model_len", model.generator.max_context()},
          {"input_modalities", model.images.processor ? Json{"text", "image"} : Json::array({"text"})},
          {"permission", Json::array()}};
}

HttpResponse models(const ServerStatus& status) {
  Json body = {{"object", "list"}};
  for (ModelList::Entry& entry : status.models.entries()) {
    for (const std::string& name : entry.api.options.model_names) {
      body["data"].push_back(describe_model(status, {&entry}, name));
    }
  }
  for (const ModelList::Choice& choice : status.models.adapters()) {
    body["data"].push_back(describe_model(status, choice, choice.adapter->name));
  }
  return {200, to_json_text(body)};
}

constexpr std::string_view kModelPath = "/v1/models/";

HttpResponse model(const ServerStatus& status) {
  const std::string_view escaped = status.path.substr(status.path.find(kModelPath) + kModelPath.size());
  const std::string name = replace_all(escaped, "%2F", "/");
  return {200, to_json_text(describe_model(status, status.models.named(name), name))};
}

constexpr std::string_view kChatFields =
    "messages!:array stream:boolean max_completion_tokens:integer temperature:number top_p:number seed:integer "
    "n:integer "
    "stop:string|array tools:array tool_choice:string|object response_format:object reasoning_effort:string "
    "logprobs:boolean";
constexpr std::string_view kCompletionFields =
    "prompt!:string|array stream:boolean max_tokens:integer temperature:number top_p:number seed:integer n:integer "
    "stop:string|array logprobs:integer echo:boolean";
constexpr std::string_view kResponseFields =
    "input!:string|array instructions:string stream:boolean max_output_tokens:integer temperature:number tools:array "
    "tool_choice:string|object text:object reasoning:object store:boolean previous_response_id:string";
constexpr std::string_view kMessageFields =
    "messages!:array system:string|array stream:boolean max_tokens:integer temperature:number tools:array "
    "tool_choice:object thinking:object stop_sequences:array output_config:object";
constexpr std::string_view kEmbeddingFields =
    "input:string|array messages:array encoding_format:string dimensions:integer truncate_prompt_tokens:integer";
constexpr std::string_view kScoreFields =
    "queries:string|array documents:string|array text_1:string|array text_2:string|array instruction:string";
constexpr std::string_view kRerankFields =
    "query!:string documents!:array top_n:integer return_documents:boolean instruction:string";

constexpr Route report(std::string_view path, Access access, Report* handler, std::string_view summary) {
  return {"GET", path, access, handler, summary};
}

constexpr Route score_at(std::string_view path) {
  return {"POST", path, Access::key, score, "Score pairs of texts", kScoreFields, ModelTask::score};
}

constexpr Route rerank_at(std::string_view path) {
  return {"POST", path, Access::key, rerank, "Rank documents for a query", kRerankFields, ModelTask::score};
}

constexpr auto kRoutes = std::to_array<Route>({
    report(kPagePath, Access::open, web_page, "The web page, which asks for the key itself"),
    report("/health", Access::open, health, "200 while every engine works"),
    report("/ping", Access::open, health, "As /health"),
    {"POST", "/ping", Access::open, health, "As /health"},
    report("/version", Access::open, version, "nibble's version"),
    report("/metrics", Access::open, metrics, "Prometheus metrics"),
    report("/openapi.json", Access::key, openapi, "This description"),
    report("/load", Access::key, load, "The number of open requests"),
    report("/plan", Access::key, load_plans, "Each model's precision, memory and sampling defaults"),
    report("/v1/models", Access::key, models, "List the models"),
    report(kModelPath, Access::key, model, "Describe a model"),
    {"POST", "/v1/responses", Access::key, responses, "OpenAI's Responses", kResponseFields, ModelTask::generate,
     responses_error},
    {"POST", "/v1/messages", Access::key, messages, "Anthropic's Messages", kMessageFields, ModelTask::generate,
     anthropic_error},
    {"POST", "/v1/messages/count_tokens", Access::key, count_message_tokens, "Count a message's tokens", kMessageFields,
     ModelTask::generate, anthropic_error},
    {"POST", "/v1/chat/completions", Access::key, chat_completions, "Continue a chat", kChatFields,
     ModelTask::generate},
    {"POST", "/v1/completions", Access::key, completions, "Continue a text", kCompletionFields, ModelTask::generate},
    {"POST", "/v1/embeddings", Access::key, embeddings, "Embed texts", kEmbeddingFields, ModelTask::embed},
    score_at("/score"),
    score_at("/v1/score"),
    rerank_at("/rerank"),
    rerank_at("/v1/rerank"),
    rerank_at("/v2/rerank"),
    {"POST", "/tokenize", Access::key, tokenize, "Turn a text or a chat into tokens",
     "prompt:string messages:array add_special_tokens:boolean return_token_strs:boolean"},
    {"POST", "/detokenize", Access::key, detokenize, "Turn tokens into text", "tokens!:array"},
    {"POST", "/v1/load_lora_adapter", Access::key, load_adapter, "Serve a LoRA adapter",
     "lora_name!:string lora_path!:string load_inplace:boolean"},
    {"POST", "/v1/unload_lora_adapter", Access::key, unload_adapter, "Stop serving one", "lora_name!:string"},
});

}  // namespace

std::span<const Route> routes() { return kRoutes; }

}  // namespace nibble
