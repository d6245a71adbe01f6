#include <algorithm>
#include <utility>

#include "server/api/chat_body.h"
#include "server/api/openai_request.h"
#include "server/api/routes.h"

// Anthropic's Messages API.
namespace nibble {
namespace {

using Kind = ReplyEvent::Kind;

// Claude Code's first block changes with the user's prompt, and would spoil the prefix cache.
std::string system_text(Json blocks, const char* field) {
  if (blocks.is_array()) {
    std::erase_if(blocks.get_ref<Json::array_t&>(), [](const Json& block) {
      return Fields(block, "system[].").text("text").value_or("").starts_with("x-anthropic-billing-header:");
    });
  }
  return joined_text(blocks, field);
}

// A tool that is loaded later is shown where it was found, as a change to the list would spoil the prefix cache.
std::string result_text(Json content, const Json& tools) {
  for (Json& block : content) {
    if (!content.is_array() || Fields(block, "content[].").get("type") != "tool_reference") continue;
    const auto tool =
        std::ranges::find_if(tools, [&](const Json& other) { return Fields(other).get("name") == block["tool_name"]; });
    const Fields found(tool == tools.end() ? block : *tool);
    const Json shown = {{"name", block["tool_name"]},
                        {"description", found.get("description")},
                        {"parameters", found.get("input_schema")}};
    block = {{"text", "You can now call this function: " + to_json_text(shown)}};
  }
  return joined_text(content, "content", true);
}

void read_message(const Fields& message, const Json& tools, ChatBody& chat) {
  const Json& role = message.get("role");
  if (role == "system") return chat.add_instruction(system_text(message.get("content"), "content"));
  if (role != "user" && role != "assistant") message.refuse_value("role", "user, assistant or system");
  const auto add_text = [&](const Json& content) {
    const std::string text = joined_text(content, "content");
    role == "user" ? chat.add_user_text(text) : chat.add_answer(text);
  };
  if (!message.get("content").is_array()) return add_text(message.get("content"));
  for (const Json& part : message.get("content")) {
    const Fields block(part, "content[].");
    const Json& type = block.get("type");
    if (type == "thinking") {
      chat.add_reasoning(block.text("thinking").value_or(""));
    } else if (type == "tool_use") {
      chat.add_call(block.text("id").value_or(""), block.text("name").value_or(""), block.object("input"));
    } else if (type == "tool_result") {
      chat.add_result(block.text("tool_use_id").value_or(""), result_text(block.get("content"), tools));
    } else if (type != "redacted_thinking") {
      add_text(Json::array({part}));
    }
  }
}

// Gives the tools that are left out of the prompt.
Json read_tools(const Fields& fields, ChatBody& chat) {
  const Fields choice = fields.inner("tool_choice");
  const std::string type = choice.text("type").value_or("auto");
  if (type == "tool") {
    chat.choose_tool(choice.text("name").value_or(""));
  } else if (type == "auto" || type == "none" || type == "any") {
    chat["tool_choice"] = type == "any" ? "required" : type;
  } else {
    choice.refuse_value("type", "auto, any, tool or none");
  }
  chat["parallel_tool_calls"] = !choice.flag("disable_parallel_tool_use", false);
  Json deferred;
  for (const Json& entry : fields.list("tools")) {
    const Fields tool(entry, "tools[].");
    if (const std::string kind = tool.text("type").value_or("custom"); kind != "custom") {
      refuse("tools", "this server has no tool of the type '{}'", printable(kind, 60));
    }
    const std::string name = tool.text("name").value_or("");
    if (name.empty()) tool.refuse_value("name", "the tool's name");
    const bool strict = tool.flag("strict", false);
    Json function = function_tool(name, tool.get("description"), tool.object("input_schema"), strict);
    if (type == "auto" && tool.flag("defer_loading", false) && !strict) {
      deferred.push_back(std::move(function));
    } else {
      chat.add_tool(std::move(function));
    }
  }
  return deferred;
}

struct MessagesRequest {
  GenerationRequest generation;
  Json deferred_tools;
};

MessagesRequest read_request(const ApiContext& api, const Fields& fields) {
  ChatBody chat(fields);
  Json deferred = read_tools(fields, chat);
  chat.add_instruction(system_text(fields.get("system"), "system"));
  if (fields.list("messages").empty()) fields.refuse_value("messages", "a list of at least one message");
  for (const Json& message : fields.list("messages")) {
    read_message(Fields(message, "messages[]."), fields.list("tools"), chat);
  }
  if (!chat["messages"].empty()) {
    const Fields last(chat["messages"].back());
    const bool continues = last.get("role") == "assistant" && is_given(last, "content") && !last.has("tool_calls");
    chat["continue_final_message"] = continues;
  }
  if (fields.has("stop_sequences")) chat["stop"] = fields.get("stop_sequences");
  const Fields output = fields.inner("output_config");
  if (output.has("format")) chat.require_schema(output.inner("format").get("schema"));
  chat["reasoning_effort"] = output.get("effort");

  MessagesRequest request{read_chat(api, chat.fields()), std::move(deferred)};
  const Fields thinking = fields.inner("thinking");
  if (thinking.has("type")) {
    request.generation.conversation->variables["enable_thinking"] = thinking.get("type") != "disabled";
  }
  if (api.model.text.markup().has_reasoning()) {
    request.generation.reasoning_budget = thinking.integer("budget_tokens", 0);
  }
  request.generation.max_tokens = fields.integer("max_tokens", 1);
  return request;
}

class MessageWriter final : public ResponseWriter {
 public:
  MessageWriter(const Job& job, std::string model)
      : id_(job.id),
        model_(std::move(model)),
        rules_(job.prepared.rules.reply),
        prompt_tokens_(std::ssize(job.prepared.prompts.front().tokens)) {}

  std::string whole(std::span<const ChoiceOutput> choices, const Usage& usage) override {
    Json all = message(usage);
    Json& blocks = all["content"];
    for (const ReplyEvent& event : choices.front().reply.events) {
      if (event.kind != Kind::arguments) {
        blocks.push_back(start_block(event, event.text));
      } else if (Json input = Json::parse(event.text, nullptr, false); input.is_object()) {
        blocks.back()["input"] = std::move(input);
      }
    }
    all.update(ending(choices.front().reply.end.value_or(ReplyEnd{})));
    return to_json_text(all);
  }

  std::string first_events() override {
    return typed_event({{"type", "message_start"}, {"message", message({prompt_tokens_})}});
  }
  std::string keep_alive_events() override { return typed_event({{"type", "ping"}}); }

  std::string events(size_t /*choice*/, const ChoiceOutput& output, const Usage& /*usage*/) override {
    std::string text;
    for (const ReplyEvent& event : output.reply.events) {
      if (begins_part(event, open_)) {
        text += stop_block();
        open_ = event.kind;
        text += block_event("content_block_start", {{"content_block", start_block(event, "")}});
      }
      if (event.kind == Kind::reasoning) text += delta("thinking_delta", "thinking", event.text);
      if (event.kind == Kind::content) text += delta("text_delta", "text", event.text);
      if (event.kind == Kind::arguments) text += delta("input_json_delta", "partial_json", event.text);
    }
    end_ = output.reply.end.value_or(end_);
    return text;
  }

  std::string last_events(const Usage& usage) override {
    const std::string stop = stop_block();
    return stop +
           typed_event({{"type", "message_delta"}, {"delta", ending(end_)}, {"usage", message(usage)["usage"]}}) +
           typed_event({{"type", "message_stop"}});
  }

  std::string error_events(const HttpError& error) override { return typed_event(Json::parse(anthropic_error(error))); }

 private:
  Json message(const Usage& usage) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_},
            {"content", Json::array()},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage",
             {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
              {"cache_creation_input_tokens", 0},
              {"cache_read_input_tokens", usage.cached_tokens},
              {"output_tokens", usage.completion_tokens}}}};
  }

  static Json ending(const ReplyEnd& end) {
    const auto* sequence = end.reason == FinishReason::stop ? std::get_if<std::string>(&end.stop) : nullptr;
    if (sequence != nullptr) return {{"stop_reason", "stop_sequence"}, {"stop_sequence", *sequence}};
    const char* reason = end.reason == FinishReason::length       ? "max_tokens"
                         : end.reason == FinishReason::tool_calls ? "tool_use"
                                                                  : "end_turn";
    return {{"stop_reason", reason}, {"stop_sequence", nullptr}};
  }

  // Nothing checks a signature, but clients keep only the thinking that has one.
  Json start_block(const ReplyEvent& event, std::string_view text) {
    if (event.kind == Kind::content) return {{"type", "text"}, {"text", text}};
    if (event.kind == Kind::reasoning) {
      return {{"type", "thinking"}, {"thinking", text}, {"signature", text.empty() ? "" : id_}};
    }
    return {{"type", "tool_use"},
            {"id", tool_call_id("toolu_", rules_, event.text, calls_++)},
            {"name", event.text},
            {"input", Json::object()}};
  }

  std::string block_event(const char* type, const Json& fields) const {
    Json event = {{"type", type}, {"index", blocks_}};
    event.update(fields);
    return typed_event(event);
  }

  std::string delta(const char* type, const char* field, std::string_view text) const {
    return block_event("content_block_delta", {{"delta", {{"type", type}, {field, text}}}});
  }

  std::string stop_block() {
    if (!open_) return "";
    std::string text = open_ == Kind::reasoning ? delta("signature_delta", "signature", id_) : "";
    text += block_event("content_block_stop", Json::object());
    ++blocks_;
    open_.reset();
    return text;
  }

  std::string id_;
  std::string model_;
  ReplyRules rules_;
  int64_t prompt_tokens_;
  std::optional<Kind> open_;
  int blocks_ = 0;  // that have stopped
  size_t calls_ = 0;
  ReplyEnd end_;
};

const char* error_type(int status) {
  switch (status) {
    case 401: return "authentication_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 500: return "api_error";
    case 503: return "overloaded_error";
    default: return "invalid_request_error";
  }
}

}  // namespace

std::string anthropic_error(const HttpError& error) {
  const std::string message =
      fmt::format("{}{}", error.is_context_overflow() ? "prompt is too long. " : "", error.what());
  return to_json_text({{"type", "error"}, {"error", {{"type", error_type(error.status())}, {"message", message}}}});
}

Job messages(const ApiContext& api, const HttpRequest& http, const Fields& fields) {
  MessagesRequest request = read_request(api, fields);
  Job job{response_id("msg_", http, fields), fields.flag("stream", false),
          api.inputs.prepare(std::move(request.generation))};
  if (auto& callable = job.prepared.rules.reply.tools; callable && !request.deferred_tools.is_null()) {
    request.deferred_tools.insert(request.deferred_tools.begin(), callable->begin(), callable->end());
    callable = std::make_shared<const Json>(std::move(request.deferred_tools));
  }
  job.writer = std::make_unique<MessageWriter>(job, api.options.model_names.front());
  return job;
}

void count_message_tokens(const ApiContext& api, const Fields& fields, JsonWriter& response) {
  response.object(
      [&] { response.field("input_tokens", api.inputs.tokenize(read_request(api, fields).generation).size()); });
}

}  // namespace nibble
