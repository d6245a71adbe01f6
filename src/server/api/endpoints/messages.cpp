#include <algorithm>
#include <utility>

#include "server/api/request/chat_body.h"
#include "server/api/request/openai_request.h"
#include "server/api/routes.h"
#include "text/templates/messages.h"

// Anthropic's Messages API.
namespace nibble {
namespace {

using Kind = ReplyEvent::Kind;

Json read_tool(const Json& entry) {
  const Fields tool(entry, "tools[].");
  if (const std::string kind = tool.text("type").value_or("custom"); kind != "custom") {
    refuse("tools", "this server has no tool of the type '{}'", printable(kind, 60));
  }
  const std::string name = tool.text("name").value_or("");
  if (name.empty()) tool.refuse_value("name", "the tool's name");
  return function_tool(name, tool.get("description"), tool.object("input_schema"), tool.flag("strict", false));
}

// Gives the tools that are left out of the prompt.
Json read_anthropic_tools(const Fields& fields, ChatBody& chat) {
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

  const Json& tools = fields.list("tools");
  const auto is_strict = [](const Json& tool) { return Fields(tool, "tools[].").flag("strict", false); };
  const auto is_deferred = [](const Json& tool) { return Fields(tool, "tools[].").flag("defer_loading", false); };
  // A grammar allows only the tools in the prompt, and without any there, no call is looked for.
  const bool defers = type == "auto" && !fields.inner("output_config").has("format") &&
                      std::ranges::none_of(tools, is_strict) && !std::ranges::all_of(tools, is_deferred);
  Json deferred;
  for (const Json& tool : tools) {
    if (defers && is_deferred(tool)) {
      deferred.push_back(read_tool(tool));
    } else {
      chat.add_tool(read_tool(tool));
    }
  }
  return deferred;
}

// Restates messages of blocks as a chat's. A tool that comes or goes later is named where it does, as a change to the
// list would spoil the prefix cache.
class MessageReader {
 public:
  // `deferred` gains the tools that messages define.
  MessageReader(ChatBody& chat, Json& deferred) : chat_(chat), deferred_(deferred) {}

  void read_system(const Json& content, const char* field) {
    Json blocks = content;
    // Claude Code's first block changes with the user's prompt.
    if (blocks.is_array()) {
      std::erase_if(blocks.get_ref<Json::array_t&>(), [](const Json& block) {
        return Fields(block, "system[].").text("text").value_or("").starts_with("x-anthropic-billing-header:");
      });
    }
    chat_.add_instruction(joined_text(restated(std::move(blocks)), field));
  }

  void read(const Fields& message) {
    const Json& role = message.get("role");
    if (role == "system") return read_system(message.get("content"), "content");
    if (role != "user" && role != "assistant") message.refuse_value("role", "user, assistant or system");
    const auto add_text = [&](Json content) {
      content = restated(std::move(content));
      role == "user" ? chat_.add_user_content(content) : chat_.add_answer(joined_text(content, "content"));
    };
    if (!message.get("content").is_array()) return add_text(message.get("content"));
    for (const Json& part : message.get("content")) {
      const Fields block(part, "content[].");
      const std::string type = block.text("type").value_or("");
      const bool is_hosted = type == "server_tool_use" || type == "mcp_tool_use" || type.ends_with("_tool_result");
      if (type == "thinking") {
        chat_.add_reasoning(block.text("thinking").value_or(""));
      } else if (type == "tool_use") {
        chat_.add_call(block.text("id").value_or(""), block.text("name").value_or(""), block.object("input"));
      } else if (type == "tool_result") {
        chat_.add_result(block.text("tool_use_id").value_or(""), restated(block.get("content"), true), "content");
      } else if (type != "redacted_thinking" && !is_hosted) {
        add_text(Json::array({part}));
      }
    }
  }

 private:
  Json restated(Json content, bool in_result = false) {
    if (!content.is_array()) return content;
    for (Json& block : content) {
      if (const auto text = restate(Fields(block, "content[]."), in_result)) block = {{"text", *text}};
    }
    return content;
  }

  // The text of a block that has some, but not in "text".
  std::optional<std::string> restate(const Fields& block, bool in_result) {
    const Json& type = block.get("type");
    if (type == "tool_reference") return offer(block.get("tool_name"));
    if (type == "tool_addition" && block.inner("tool").has("definition")) {
      deferred_.push_back(read_tool(block.inner("tool").object("definition")));
      return offer(deferred_.back()["function"]["name"]);
    }
    if (type == "tool_addition") return offer(block.inner("tool").get("name"));
    if (type == "tool_removal") return "You can no longer call " + to_json_text(block.inner("tool").get("name"));
    if (type != "search_result" && type != "document") return std::nullopt;
    const std::string title = block.text("title").value_or("");
    if (type == "search_result") {
      return paragraphs(paragraphs(title, block.text("source").value_or("")),
                        joined_text(block.get("content"), "content", in_result));
    }
    const Fields source = block.inner("source");
    if (source.get("type") != "text" && source.get("type") != "content") return std::nullopt;
    return paragraphs(title, joined_text(source.get(source.has("data") ? "data" : "content"), "content", in_result));
  }

  // The prompt's list already shows a tool that is not deferred.
  std::string offer(const Json& name) const {
    const auto tool = std::ranges::find_if(deferred_, [&](const Json& one) { return one["function"]["name"] == name; });
    return "You can now call this function: " + to_json_text(tool == deferred_.end() ? name : (*tool)["function"]);
  }

  ChatBody& chat_;
  Json& deferred_;
};

struct MessagesRequest {
  GenerationRequest generation;
  Json deferred_tools;
};

MessagesRequest read_request(const ApiContext& api, const Fields& fields) {
  ChatBody chat(fields, api.model.images.processor != nullptr);
  Json deferred = read_anthropic_tools(fields, chat);
  MessageReader reader(chat, deferred);
  reader.read_system(fields.get("system"), "system");
  if (fields.list("messages").empty()) fields.refuse_value("messages", "a list of at least one message");
  for (const Json& message : fields.list("messages")) reader.read(Fields(message, "messages[]."));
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

// A block's input is an object, so of arguments that break off it has those that were finished.
std::string whole_members(const std::string& arguments) {
  JsonScanner scanner;
  size_t last_comma = 1;
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (scanner.is_outside_string(arguments[at]) && arguments[at] == ',' && scanner.depth() == 1) last_comma = at;
  }
  if (scanner.depth() == 0) return arguments;
  return Json::accept(arguments + "}") ? arguments + "}" : arguments.substr(0, last_comma) + "}";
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
      } else if (Json input = Json::parse(whole_members(event.text), nullptr, false); input.is_object()) {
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
  job.writer = std::make_unique<MessageWriter>(job, model_name_in_reply(api, fields));
  return job;
}

void count_message_tokens(const ApiContext& api, const Fields& fields, JsonWriter& response) {
  response.object(
      [&] { response.field("input_tokens", api.inputs.tokenize(read_request(api, fields).generation).size()); });
}

}  // namespace nibble
