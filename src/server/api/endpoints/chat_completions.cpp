#include <utility>

#include "server/api/request/openai_request.h"
#include "server/api/routes.h"

namespace nibble {
namespace {

using Kind = ReplyEvent::Kind;

// The assistant's words that the reply continues.
std::string read_echo(const Fields& fields) {
  const Fields last(fields.get("messages").back());
  return last.get("role") == "assistant" && last.get("content").is_string() ? *last.text("content") : "";
}

class ChatWriter final : public OpenAiWriter {
 public:
  ChatWriter(const Job& job, OpenAiFormat format, std::string echo)
      : OpenAiWriter(job, std::move(format), job.stream ? "chat.completion.chunk" : "chat.completion"),
        prompt_(job.prepared.prompts.front().tokens),
        echo_(std::move(echo)),
        streams_(job.prepared.requests.front().choices) {}

  std::string whole(std::span<const ChoiceOutput> choices, const Usage& usage) override {
    JsonWriter json;
    json.object([&] {
      write_envelope(json, [&] {
        for (size_t i = 0; i < choices.size(); ++i) {
          write_choice(json, i, "message", &choices[i], [&] { write_message(json, choices[i].reply); });
        }
      });
      write_usage(json, usage);
      write_prompt_logprobs(json, choices.front());
      if (format().token_ids) json.field("prompt_token_ids", prompt_);
    });
    return json.take();
  }

  // A chunk for each event. The last carries the step's tokens and its end.
  std::string events(size_t choice, const ChoiceOutput& output, const Usage& usage) override {
    JsonWriter json;
    Stream& stream = streams_[choice];
    const auto write_chunk = [&](bool last, JsonWriter::Contents delta) {
      json.event([&] {
        write_envelope(json, [&] { write_choice(json, choice, "delta", last ? &output : nullptr, delta); });
        if (format().continuous_usage) write_usage(json, usage);
        if (!std::exchange(stream.begun, true) && format().token_ids) json.field("prompt_token_ids", prompt_);
      });
    };
    if (!stream.begun) {
      write_chunk(false, [&] {
        json.field("role", "assistant");
        json.field("content", echo_);
      });
    }
    const std::vector<ReplyEvent>& added = output.reply.events;
    for (const ReplyEvent& event : added) {
      write_chunk(&event == &added.back(), [&] { write_delta(json, event, stream); });
    }
    // A stream shows life while the parser holds text back.
    if (added.empty()) {
      write_chunk(true, [&] {
        if (!rules().markup.has_reasoning() && !rules().tools) json.field("content", "");
      });
    }
    return json.take();
  }

 private:
  struct Stream {
    bool begun = false;
    int calls = 0;
  };

  void write_choice(JsonWriter& json, size_t index, std::string_view key, const ChoiceOutput* output,
                    JsonWriter::Contents message) const {
    json.object([&] {
      json.field("index", index);
      json.key(key).object(message);
      if (output != nullptr && format().logprobs) {
        json.key("logprobs").object([&] { write_logprobs(json, *output); });
      } else {
        json.field("logprobs", nullptr);
      }
      if (output == nullptr) return json.field("finish_reason", nullptr);
      write_ending(json, *output);
    });
  }

  void write_message(JsonWriter& json, const Reply& reply) const {
    const std::string content = echo_ + reply.joined(Kind::content);
    const std::string reasoning = reply.joined(Kind::reasoning);
    json.field("role", "assistant");
    json.field_or_null("content", content, !content.empty() || reply.events.empty());
    json.field("refusal", nullptr);
    json.field_or_null("reasoning", reasoning, !reasoning.empty());
    std::vector<ToolCall> calls = reply.calls();
    if (format().function_call && !calls.empty()) write_function(json, "function_call", std::exchange(calls, {})[0]);
    json.key("tool_calls").list([&] {
      for (size_t i = 0; i < calls.size(); ++i) json.object([&] { write_call(json, calls[i], i); });
    });
  }

  void write_delta(JsonWriter& json, const ReplyEvent& event, Stream& stream) const {
    if (event.kind == Kind::reasoning) return json.field("reasoning", event.text);
    if (event.kind == Kind::content) return json.field("content", event.text);
    if (format().function_call) {
      if (event.kind == Kind::call) return write_function(json, "function_call", {.name = event.text});
      json.key("function_call").object([&] { json.field("arguments", event.text); });
      return;
    }
    json.key("tool_calls").list([&] {
      json.object([&] {
        if (event.kind == Kind::call) {
          write_call(json, {.name = event.text}, stream.calls);
          json.field("index", stream.calls++);
        } else {
          json.field("index", stream.calls - 1);
          json.key("function").object([&] { json.field("arguments", event.text); });
        }
      });
    });
  }

  void write_call(JsonWriter& json, const ToolCall& call, size_t index) const {
    json.field("id", tool_call_id("chatcmpl-tool-", rules(), call.name, index));
    json.field("type", "function");
    write_function(json, "function", call);
  }

  static void write_function(JsonWriter& json, std::string_view key, const ToolCall& call) {
    json.key(key).object([&] {
      json.field("name", call.name);
      json.field("arguments", call.arguments);
    });
  }

  void write_logprobs(JsonWriter& json, const ChoiceOutput& output) const {
    const auto write_token = [&](int32_t token, float logprob) {
      json.field("token", token_name(token));
      json.field("logprob", finite(logprob));
      json.key("bytes").list([&] {
        for (const char byte : tokenizer().bytes(token)) json.value(static_cast<uint8_t>(byte));
      });
    };
    const auto write_position = [&](const ScoredToken& scored) {
      write_token(scored.token, scored.logprob);
      json.key("top_logprobs").list([&] {
        for (const Candidate& other : likeliest(scored, *format().logprobs)) {
          json.object([&] { write_token(other.token, other.logprob); });
        }
      });
    };
    json.key("content").list([&] {
      for (const ScoredToken& scored : output.tokens) json.object([&] { write_position(scored); });
    });
  }

  std::vector<int32_t> prompt_;
  std::string echo_;
  std::vector<Stream> streams_;
};

}  // namespace

Job chat_completions(const ApiContext& api, const HttpRequest& http, const Fields& fields) {
  GenerationRequest request = read_chat(api, fields);
  OpenAiFormat format = read_format(api, fields);
  const int top = read_logprob_count(api, fields, "top_logprobs").value_or(0);
  if (fields.flag("logprobs", false)) format.logprobs = top;
  if (top > 0 && !format.logprobs) refuse("top_logprobs", "'top_logprobs' needs 'logprobs' to be true");
  request.engine.logprobs = format.logprobs;
  request.engine.prompt_logprobs = format.prompt_logprobs;
  request.output.keep_tokens = format.logprobs || format.token_ids;
  request.output.include_reasoning = fields.flag("include_reasoning", true);
  format.function_call = uses_functions(fields);
  request.max_tokens = read_max_tokens(fields, format.prompt_logprobs ? 0 : 1);

  Job job{response_id("chatcmpl-", http, fields), format.stream, api.inputs.prepare(std::move(request))};
  job.writer = std::make_unique<ChatWriter>(job, format, format.echo ? read_echo(fields) : "");
  return job;
}

}  // namespace nibble
