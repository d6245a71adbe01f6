#include "server/api/response/openai_response.h"

#include <algorithm>

#include "base/utf8.h"

namespace nibble {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

const char* error_type(const HttpError& error) {
  switch (error.status()) {
    case 404: return "NotFoundError";
    case 429: return "RateLimitError";
    case 500: return "InternalServerError";
    case 503: return "ServiceUnavailableError";
    default: return error.is_unreadable_body() ? "Bad Request" : "BadRequestError";
  }
}

const char* finish_reason_name(FinishReason reason, ReplyForm form, bool function_call) {
  if (reason == FinishReason::length) return "length";
  // A call that the request named was not the model's choice.
  if (reason != FinishReason::tool_calls || form == ReplyForm::arguments) return "stop";
  return function_call ? "function_call" : "tool_calls";
}

}  // namespace

std::string openai_error(const HttpError& error) {
  if (error.status() == 401) return R"({"error":"Unauthorized"})";
  Json body;
  body["error"] = {{"message", error.what()},
                   {"type", error_type(error)},
                   {"param", error.field().empty() ? Json() : Json(error.field())},
                   {"code", error.status()}};
  return to_json_text(body);
}

OpenAiWriter::OpenAiWriter(const Job& job, OpenAiFormat format, std::string_view object)
    : id_(job.id),
      format_(std::move(format)),
      object_(object),
      tokenizer_(job.prepared.rules.tokenizer),
      rules_(job.prepared.rules.reply) {}

std::string OpenAiWriter::last_events(const Usage& usage) {
  JsonWriter json;
  if (format_.final_usage) {
    json.event([&] {
      write_envelope(json, [] {});
      write_usage(json, usage);
    });
  }
  return json.take().append(kDone);
}

std::string OpenAiWriter::error_events(const HttpError& error) {
  return fmt::format("data: {}\n\n{}", openai_error(error), kDone);
}

void OpenAiWriter::write_envelope(JsonWriter& json, JsonWriter::Contents choices) const {
  json.field("id", id_);
  json.field("object", object_);
  json.field("created", created_);
  json.field("model", format_.model_name);
  json.key("choices").list(choices);
}

void OpenAiWriter::write_usage(JsonWriter& json, const Usage& usage) const {
  json.key("usage").object([&] {
    json.field("prompt_tokens", usage.prompt_tokens);
    json.field("total_tokens", usage.prompt_tokens + usage.completion_tokens);
    json.field("completion_tokens", usage.completion_tokens);
    if (format_.cached_token_details) {
      json.key("prompt_tokens_details").object([&] { json.field("cached_tokens", usage.cached_tokens); });
    }
    if (rules_.markup.has_reasoning()) {
      json.key("completion_tokens_details").object([&] { json.field("reasoning_tokens", usage.reasoning_tokens); });
    }
  });
}

void OpenAiWriter::write_ending(JsonWriter& json, const ChoiceOutput& output) const {
  if (const std::optional<ReplyEnd>& end = output.reply.end) {
    json.field("finish_reason", finish_reason_name(end->reason, rules_.form, format_.function_call));
    std::visit([&](const auto& stop) { json.field("stop_reason", stop); }, end->stop);
  } else {
    json.field("finish_reason", nullptr);
    json.field("stop_reason", nullptr);
  }
  if (!format_.token_ids) return;
  json.key("token_ids").list([&] {
    for (const ScoredToken& scored : output.tokens) json.value(scored.token);
  });
}

void OpenAiWriter::write_prompt_logprobs(JsonWriter& json, const ChoiceOutput& output) const {
  if (!format_.prompt_logprobs) return json.field("prompt_logprobs", nullptr);
  const auto write_entry = [&](int32_t token, float logprob, int rank) {
    json.key(std::to_string(token)).object([&] {
      json.field("logprob", finite(logprob));
      json.field("rank", rank);
      json.field("decoded_token", token_name(token));
    });
  };
  const auto write_position = [&](const ScoredToken& scored) {
    write_entry(scored.token, scored.logprob, scored.rank);
    int rank = 0;
    for (const Candidate& candidate : likeliest(scored, *format_.prompt_logprobs)) {
      ++rank;
      if (candidate.token != scored.token) write_entry(candidate.token, candidate.logprob, rank);
    }
  };
  json.key("prompt_logprobs").list([&] {
    json.value(nullptr);
    for (const ScoredToken& scored : output.prompt_scores) json.object([&] { write_position(scored); });
  });
}

std::string OpenAiWriter::token_name(int32_t token) const {
  if (format_.tokens_as_ids || tokenizer_ == nullptr) return "token_id:" + std::to_string(token);
  return to_valid_utf8(tokenizer_->bytes(token));
}

std::span<const Candidate> OpenAiWriter::likeliest(const ScoredToken& scored, int count) {
  return std::span(scored.top).first(std::min<size_t>(count, scored.top.size()));
}

}  // namespace nibble
