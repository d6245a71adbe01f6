#include "server/responses.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <random>
#include <unordered_set>

#include "base/utf8.h"
#include "server/api/fields.h"

namespace nibble {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

// JSON has no minus infinity.
double finite(float logprob) { return logprob > -9999 ? logprob : -9999.0; }

std::span<const Candidate> likeliest(const ScoredToken& scored, int count) {
  return std::span(scored.top).first(std::min<size_t>(count, scored.top.size()));
}

// Skips the search for an equal key, and the deep copies that a growing ordered object makes.
class ObjectBuilder {
 public:
  explicit ObjectBuilder(size_t capacity) { members().reserve(capacity); }

  ObjectBuilder& add(std::string key, Json value) {
    members().emplace_back(std::move(key), std::move(value));
    return *this;
  }

  Json take() { return std::move(object_); }

 private:
  Json::object_t& members() { return object_.get_ref<Json::object_t&>(); }

  Json object_ = Json::object();
};

// An object with room for all that is added later.
Json roomy_object() { return ObjectBuilder(10).take(); }

Json list_of(Json item) {
  Json list = Json::array();
  list.push_back(std::move(item));
  return list;
}

std::string event(const Json& chunk) { return "data: " + to_json_text(chunk) + "\n\n"; }

}  // namespace

std::string random_id(size_t length) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghijklmnopqrstuvwxyz";
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  std::string id(length, ' ');
  for (char& c : id) c = kAlphabet[random() % kAlphabet.size()];
  return id;
}

ResponseWriter::ResponseWriter(const Job& job, std::string model_name, const Tokenizer* tokenizer)
    : job_(job),
      model_name_(std::move(model_name)),
      tokenizer_(tokenizer),
      created_(std::time(nullptr)),
      written_(job.requests.size()) {}

Json ResponseWriter::envelope(Json choices) const {
  const char* const chat_kind = job_.stream ? "chat.completion.chunk" : "chat.completion";
  Json object = roomy_object();
  object["id"] = job_.id;
  object["object"] = job_.chat ? chat_kind : "text_completion";
  object["created"] = created_;
  object["model"] = model_name_;
  object["choices"] = std::move(choices);
  return object;
}

Json ResponseWriter::usage_object(const Usage& usage) const {
  Json object = roomy_object();
  object["prompt_tokens"] = usage.prompt_tokens;
  object["total_tokens"] = usage.prompt_tokens + usage.completion_tokens;
  object["completion_tokens"] = usage.completion_tokens;
  if (job_.cached_token_details) object["prompt_tokens_details"]["cached_tokens"] = usage.cached_tokens;
  if (job_.reply_rules.markup.has_reasoning()) {
    object["completion_tokens_details"]["reasoning_tokens"] = usage.reasoning_tokens;
  }
  return object;
}

std::string ResponseWriter::token_name(int32_t token) const {
  if (job_.tokens_as_ids || tokenizer_ == nullptr) return "token_id:" + std::to_string(token);
  return to_valid_utf8(tokenizer_->bytes(token));
}

Json ResponseWriter::completion_logprobs(size_t choice, const Output& output) {
  Json offsets = Json::array();
  Json logprobs = Json::array();
  Json names = Json::array();
  Json tops = Json::array();
  const auto add = [&](int32_t token, Json logprob, Json top) {
    std::string name = token_name(token);
    offsets.push_back(written_[choice].characters);
    written_[choice].characters += count_characters(name);
    names.push_back(std::move(name));
    logprobs.push_back(std::move(logprob));
    tops.push_back(std::move(top));
  };
  const auto add_scored = [&](const ScoredToken& scored) {
    // Parts of characters share a name, which goes to the likeliest.
    std::unordered_set<std::string> seen;
    ObjectBuilder top(scored.top.size() + 1);
    const auto add_candidate = [&](int32_t token, float logprob) {
      if (const auto [name, fresh] = seen.insert(token_name(token)); fresh) top.add(*name, finite(logprob));
    };
    for (const Candidate& candidate : likeliest(scored, *job_.logprobs)) {
      add_candidate(candidate.token, candidate.logprob);
    }
    add_candidate(scored.token, scored.logprob);
    add(scored.token, finite(scored.logprob), top.take());
  };
  if (job_.echo && !written_[choice].begun) {
    add(job_.prompt_of(choice).tokens.front(), nullptr, nullptr);
    for (const ScoredToken& scored : output.prompt_scores) add_scored(scored);
  }
  for (const ScoredToken& scored : output.tokens) add_scored(scored);
  return ObjectBuilder(4)
      .add("text_offset", std::move(offsets))
      .add("token_logprobs", std::move(logprobs))
      .add("tokens", std::move(names))
      .add("top_logprobs", std::move(tops))
      .take();
}

Json ResponseWriter::chat_logprobs(const Output& output) const {
  const auto entry = [&](int32_t token, float logprob) {
    Json bytes = Json::array();
    for (const char byte : tokenizer_->bytes(token)) bytes.push_back(static_cast<uint8_t>(byte));
    return ObjectBuilder(4)
        .add("token", token_name(token))
        .add("logprob", finite(logprob))
        .add("bytes", std::move(bytes))
        .take();
  };
  Json content = Json::array();
  for (const ScoredToken& scored : output.tokens) {
    content.push_back(entry(scored.token, scored.logprob));
    Json& top = content.back()["top_logprobs"] = Json::array();
    for (const Candidate& candidate : likeliest(scored, *job_.logprobs)) {
      top.push_back(entry(candidate.token, candidate.logprob));
    }
  }
  return ObjectBuilder(1).add("content", std::move(content)).take();
}

Json ResponseWriter::prompt_logprobs(const Output& output) const {
  if (!job_.prompt_logprobs) return nullptr;
  Json positions = list_of(nullptr);
  for (const ScoredToken& scored : output.prompt_scores) {
    ObjectBuilder position(scored.top.size() + 1);
    const auto add = [&](int32_t token, float logprob, int rank) {
      position.add(std::to_string(token), ObjectBuilder(3)
                                              .add("logprob", finite(logprob))
                                              .add("rank", rank)
                                              .add("decoded_token", token_name(token))
                                              .take());
    };
    add(scored.token, scored.logprob, scored.rank);
    int rank = 0;
    for (const Candidate& candidate : likeliest(scored, *job_.prompt_logprobs)) {
      ++rank;
      if (candidate.token != scored.token) add(candidate.token, candidate.logprob, rank);
    }
    positions.push_back(position.take());
  }
  return positions;
}

Json ResponseWriter::call_object(const std::string& name, const std::string& arguments) const {
  const CallSyntax* syntax = job_.reply_rules.markup.calls;
  Json call = roomy_object();
  call["id"] = syntax != nullptr && syntax->short_ids ? random_id(9) : "chatcmpl-tool-" + random_id(16);
  call["type"] = "function";
  call["function"]["name"] = name;
  call["function"]["arguments"] = arguments;
  return call;
}

Json ResponseWriter::message(size_t choice, const Reply& reply) const {
  const std::string content = job_.prompt_of(choice).echo + reply.content;
  Json object = roomy_object();
  object["role"] = "assistant";
  object["content"] = content.empty() && !reply.empty() ? Json() : Json(content);
  object["refusal"] = nullptr;
  object["reasoning"] = reply.reasoning.empty() ? Json() : Json(reply.reasoning);
  Json& calls = object["tool_calls"] = Json::array();
  for (const ToolCall& call : reply.calls) calls.push_back(call_object(call.name, call.arguments));
  return object;
}

// At least one, so that a stream shows life while the parser holds text back.
std::vector<Json> ResponseWriter::deltas(size_t choice, const Reply& reply) {
  std::vector<Json> result;
  const auto add = [&](const char* key, Json value) {
    result.push_back(ObjectBuilder(2).add(key, std::move(value)).take());
  };
  Written& written = written_[choice];
  if (!written.begun) {
    add("role", "assistant");
    result.back()["content"] = job_.prompt_of(choice).echo;
  }
  const bool only_text = !job_.reply_rules.markup.has_reasoning() && !job_.reply_rules.tools;
  if (!reply.reasoning.empty()) add("reasoning", reply.reasoning);
  if (!reply.content.empty() || (reply.empty() && only_text)) add("content", reply.content);
  for (const ToolCall& call : reply.calls) {
    Json head = call_object(call.name, "");
    Json tail;
    head["index"] = tail["index"] = written.calls++;
    tail["function"]["arguments"] = call.arguments;
    add("tool_calls", list_of(std::move(head)));
    add("tool_calls", list_of(std::move(tail)));
  }
  if (reply.empty() && !only_text) result.push_back(Json::object());
  return result;
}

void ResponseWriter::add_choice_fields(size_t choice, const Output& output, Json& object) {
  Json& logprobs = object["logprobs"];
  if (job_.logprobs) logprobs = job_.chat ? chat_logprobs(output) : completion_logprobs(choice, output);
  object["finish_reason"] = output.finish_reason.empty() ? Json() : Json(output.finish_reason);
  Json& stop_reason = object["stop_reason"];
  if (const auto* token = std::get_if<int32_t>(&output.stop_reason)) stop_reason = *token;
  if (const auto* text = std::get_if<std::string>(&output.stop_reason)) stop_reason = *text;
  if (job_.token_ids) {
    Json& ids = object["token_ids"] = Json::array();
    for (const ScoredToken& scored : output.tokens) ids.push_back(scored.token);
  }
  written_[choice].begun = true;
}

Json ResponseWriter::completion_choice(size_t choice, const Output& output) {
  const bool first = !written_[choice].begun;
  Json object = roomy_object();
  object["index"] = choice;
  object["text"] = first ? job_.prompt_of(choice).echo + output.reply.content : output.reply.content;
  add_choice_fields(choice, output, object);
  if (!job_.stream) object["prompt_logprobs"] = prompt_logprobs(output);
  if (job_.token_ids && first) object["prompt_token_ids"] = job_.prompt_of(choice).tokens;
  return object;
}

std::string ResponseWriter::whole(std::span<const Output> outputs, const Usage& usage) {
  Json choices = Json::array();
  for (size_t choice = 0; choice < outputs.size(); ++choice) {
    choices.push_back(job_.chat ? roomy_object() : completion_choice(choice, outputs[choice]));
    if (!job_.chat) continue;
    choices.back()["index"] = choice;
    choices.back()["message"] = message(choice, outputs[choice].reply);
    add_choice_fields(choice, outputs[choice], choices.back());
  }
  Json body = envelope(std::move(choices));
  body["usage"] = usage_object(usage);
  if (job_.chat) body["prompt_logprobs"] = prompt_logprobs(outputs.front());
  if (job_.chat && job_.token_ids) body["prompt_token_ids"] = job_.prompts.front().tokens;
  return to_json_text(body);
}

std::string ResponseWriter::events(size_t choice, const Output& output, const Usage& usage) {
  const auto chunk_of = [&](Json object) {
    Json chunk = envelope(list_of(std::move(object)));
    if (job_.continuous_usage) chunk["usage"] = usage_object(usage);
    return chunk;
  };
  if (!job_.chat) return event(chunk_of(completion_choice(choice, output)));

  std::string text;
  const bool first = !written_[choice].begun;
  std::vector<Json> all = deltas(choice, output.reply);
  for (size_t i = 0; i < all.size(); ++i) {
    Json object = roomy_object();
    object["index"] = choice;
    object["delta"] = std::move(all[i]);
    object["logprobs"] = nullptr;
    object["finish_reason"] = nullptr;
    if (i + 1 == all.size()) add_choice_fields(choice, output, object);
    Json chunk = chunk_of(std::move(object));
    if (job_.token_ids && first && i == 0) chunk["prompt_token_ids"] = job_.prompts.front().tokens;
    text += event(chunk);
  }
  return text;
}

std::string ResponseWriter::last_events(const Usage& usage) const {
  if (!job_.final_usage) return std::string(kDone);
  Json chunk = envelope(Json::array());
  chunk["usage"] = usage_object(usage);
  return event(chunk).append(kDone);
}

std::string ResponseWriter::error_events(std::string_view error_body) {
  return std::string("data: ").append(error_body).append("\n\n").append(kDone);
}

}  // namespace nibble
