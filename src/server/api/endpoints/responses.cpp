#include <ctime>
#include <map>
#include <set>
#include <utility>

#include "server/api/request/chat_body.h"
#include "server/api/request/openai_request.h"
#include "server/api/routes.h"
#include "server/request_memory.h"
#include "text/reply/calls/literal_reader.h"

// OpenAI's Responses API.
namespace nibble {
namespace {

using Kind = ReplyEvent::Kind;

// The model sees a tool of a namespace as NAMESPACE__NAME, and a custom tool as a function of one string.
struct ToolName {
  std::string name;
  std::string space;
  bool custom = false;

  std::string shown() const { return space.empty() ? name : space + "__" + name; }
};

using ToolNames = std::map<std::string, ToolName>;

ToolName name_of(const Fields& tool) { return {tool.text("name").value_or(""), tool.text("namespace").value_or("")}; }

// Hosted tools are skipped.
void read_response_tools(const Json& tools, const std::string& space, ChatBody& chat, ToolNames& names) {
  for (const Json& entry : tools) {
    const Fields tool(entry, "tools[].");
    const Json& type = tool.get("type");
    if (type != "function" && type != "custom" && type != "namespace") continue;
    const ToolName name{name_of(tool).name, space, type == "custom"};
    if (name.name.empty()) tool.refuse_value("name", "the tool's name");
    if (type == "namespace") {
      read_response_tools(tool.list("tools"), name.shown(), chat, names);
      continue;
    }
    if (!names.emplace(name.shown(), name).second) continue;
    Json input = {{"type", "string"}};
    if (const auto grammar = tool.inner("format").text("definition")) {
      input["description"] = "It follows this grammar:\n" + *grammar;
    }
    const Json parameters = !name.custom
                                ? tool.object("parameters")
                                : Json{{"type", "object"}, {"properties", {{"input", input}}}, {"required", {"input"}}};
    chat.add_tool(function_tool(name.shown(), tool.get("description"), parameters, tool.flag("strict", false)));
  }
}

void read_item(const Fields& item, ChatBody& chat, ToolNames& names) {
  const std::string type = item.text("type").value_or("message");
  const std::string call_id = item.text("call_id").value_or("");
  if (type == "reasoning") {
    return chat.add_reasoning(joined_text(item.get(is_given(item, "content") ? "content" : "summary"), "content"));
  }
  if (type == "function_call") return chat.add_call(call_id, name_of(item).shown(), item.get("arguments"));
  if (type == "custom_tool_call") return chat.add_call(call_id, name_of(item).shown(), {{"input", item.get("input")}});
  if (type == "function_call_output" || type == "custom_tool_call_output") {
    return chat.add_result(call_id, item.get("output"), "output");
  }
  if (type == "additional_tools" || type == "tool_search_output") {
    return read_response_tools(item.list("tools"), "", chat, names);
  }
  if (type == "item_reference") {
    refuse("input", "'item_reference' is not supported. Send the item, or 'previous_response_id'");
  }
  if (type != "message") return;  // what a hosted tool did
  const Json& role = item.get("role");
  if (role == "user") return chat.add_user_content(item.get("content"));
  const std::string text = joined_text(item.get("content"), "content");
  if (role == "assistant") return chat.add_answer(text);
  if (role != "system" && role != "developer") item.refuse_value("role", "user, assistant, system or developer");
  chat.add_instruction(text);
}

void keep_allowed_tools(const Fields& choice, ChatBody& chat) {
  std::set<Json> allowed;
  for (const Json& tool : choice.list("tools")) allowed.emplace(name_of(Fields(tool, "tool_choice.tools[].")).shown());
  for (Json& tool : std::exchange(chat["tools"], {})) {
    if (allowed.contains(tool["function"]["name"])) chat.add_tool(std::move(tool));
  }
  chat["tool_choice"] = choice.text("mode").value_or("auto");
}

void read_output_rules(const Fields& fields, ChatBody& chat) {
  const Json& choice = fields.get("tool_choice");
  if (Fields(choice).get("type") == "allowed_tools") {
    keep_allowed_tools(fields.inner("tool_choice"), chat);
  } else if (choice.is_object()) {
    const ToolName name = name_of(fields.inner("tool_choice"));
    if (name.name.empty()) fields.refuse_value("tool_choice", "auto, none, required, or a function by its name");
    chat.choose_tool(name.shown());
  } else {
    chat["tool_choice"] = choice;
  }
  chat["parallel_tool_calls"] = fields.get("parallel_tool_calls");
  chat["reasoning_effort"] = fields.inner("reasoning").get("effort");
  const Fields format = fields.inner("text").inner("format");
  if (format.get("type") == "json_schema") return chat.require_schema(format.get("schema"));
  chat["response_format"] = fields.inner("text").get("format");
}

// Those of any earlier response, and then the request's own.
Json read_input(const ApiContext& api, const Fields& fields, MemoryLease& memory) {
  Json items = Json::array();
  if (const auto id = fields.text("previous_response_id")) {
    const auto stored = api.stored.find(*id);
    if (!stored) {
      throw HttpError(404, fmt::format("the response '{}' is not stored", printable(*id, 100)), "previous_response_id");
    }
    memory.resize(memory_to_prepare(*stored));
    items = parse_client_json(*stored, "the stored conversation");
  }
  if (fields.get("input").is_string()) {
    items.push_back({{"role", "user"}, {"content", fields.get("input")}});
  } else {
    for (const Json& item : fields.list("input")) items.push_back(item);
  }
  if (items.empty()) fields.refuse_value("input", "a string, or a list of at least one item");
  return items;
}

Json error_object(const HttpError& error) {
  const char* code = error.is_context_overflow() ? "context_length_exceeded"
                     : error.status() == 429     ? "rate_limit_exceeded"
                     : error.status() >= 500     ? "server_error"
                                                 : "invalid_request";
  return {{"message", error.what()},
          {"type", error.status() >= 500 ? "server_error" : "invalid_request_error"},
          {"param", error.field().empty() ? Json() : Json(error.field())},
          {"code", code}};
}

// Finds a custom tool's input in its arguments, {"input": "..."}, as they come.
class CustomInput {
 public:
  // What the input has gained.
  std::string push(std::string_view more) {
    arguments_ += more;
    Cursor in(arguments_, TextEnd::more_may_come, position_);
    if (position_ == 0 && !(in.take("{") && in.take(R"("input")") && in.take(":") && in.take("\""))) return "";
    std::string text;
    for (position_ = in.position();; position_ = in.position()) {
      std::string piece;
      if (take_string_piece(in, "\"", piece) != Reading::unfinished || in.starved()) return text;
      text += piece;
    }
  }

  // The input of arguments that began in another way. Where they have none, they are the input.
  std::string finish() const {
    if (position_ > 0) return "";
    const Json arguments = Json::parse(arguments_, nullptr, false);
    return arguments.contains("input") && arguments["input"].is_string() ? arguments["input"].get<std::string>()
                                                                         : arguments_;
  }

 private:
  std::string arguments_;
  size_t position_ = 0;
};

class ItemWriter final : public ResponseWriter {
 public:
  // `input` is the items to store, as JSON text, or empty.
  ItemWriter(const ApiContext& api, const Job& job, const Fields& fields, ToolNames tools, std::string input)
      : stream_(job.stream),
        rules_(job.prepared.rules.reply),
        tools_(std::move(tools)),
        store_(api.stored),
        input_(std::move(input)) {
    response_ = {{"id", job.id},
                 {"object", "response"},
                 {"created_at", std::time(nullptr)},
                 {"model", model_name_in_reply(api, fields)},
                 {"status", "in_progress"},
                 {"error", nullptr},
                 {"incomplete_details", nullptr},
                 {"output", Json::array()},
                 {"usage", nullptr},
                 {"tools", Json::array()},
                 {"tool_choice", "auto"},
                 {"parallel_tool_calls", true},
                 {"store", !input_.empty()}};
    for (const char* name :
         {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning",
          "temperature", "text", "tool_choice", "tools", "top_p"}) {
      if (fields.has(name)) response_[name] = fields.get(name);
    }
    memory_.resize(memory_to_prepare(to_json_text(response_)) + 2 * input_.size());
  }

  std::string whole(std::span<const ChoiceOutput> choices, const Usage& usage) override {
    events(0, choices.front(), usage);
    last_events(usage);
    return to_json_text(response_);
  }

  std::string first_events() override {
    emit("created", {{"response", response_}});
    return keep_alive_events();
  }

  // Codex takes no comment for a sign of life.
  std::string keep_alive_events() override {
    emit("in_progress", {{"response", response_}});
    return std::exchange(events_, {});
  }

  std::string events(size_t /*choice*/, const ChoiceOutput& output, const Usage& /*usage*/) override {
    for (const ReplyEvent& event : output.reply.events) {
      if (begins_part(event, open_)) open_item(event);
      if (event.kind != Kind::call) add_text(custom_ ? custom_->push(event.text) : event.text);
    }
    cut_short_ = output.reply.end && output.reply.end->reason == FinishReason::length;
    return std::exchange(events_, {});
  }

  std::string last_events(const Usage& usage) override {
    const char* status = cut_short_ ? "incomplete" : "completed";
    close_item(status);
    response_["status"] = status;
    if (cut_short_) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["usage"] = {{"input_tokens", usage.prompt_tokens},
                          {"input_tokens_details", {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
                          {"output_tokens", usage.completion_tokens},
                          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    if (!input_.empty()) {
      for (const Json& item : response_["output"]) input_.insert(input_.size() - 1, "," + to_json_text(item));
      store_.add(response_["id"], std::move(input_));
    }
    emit(status, {{"response", response_}});
    return std::exchange(events_, {});
  }

  std::string error_events(const HttpError& error) override {
    response_["status"] = "failed";
    response_["error"] = error_object(error);
    emit("failed", {{"response", response_}});
    return std::exchange(events_, {});
  }

 private:
  void emit(std::string_view type, const Json& fields) {
    if (!stream_) return;
    Json event = {{"type", fmt::format("response.{}", type)}, {"sequence_number", sequence_number_++}};
    event.update(fields);
    events_ += typed_event(event);
  }

  void emit_in_item(std::string_view type, Json fields) {
    fields["output_index"] = response_["output"].size();
    if (!fields.contains("item")) fields["item_id"] = item_["id"];
    if (!fields.contains("item") && open_ != Kind::call) fields["content_index"] = 0;
    emit(type, fields);
  }

  void emit_text(std::string_view stage, const char* field, std::string_view text) {
    const char* stem = open_ == Kind::reasoning ? "reasoning_text"
                       : open_ == Kind::content ? "output_text"
                       : custom_                ? "custom_tool_call_input"
                                                : "function_call_arguments";
    Json fields = {{field, text}};
    if (open_ == Kind::content) fields["logprobs"] = Json::array();
    if (open_ == Kind::call) fields["name"] = item_["name"];
    emit_in_item(fmt::format("{}.{}", stem, stage), std::move(fields));
  }

  void add_text(const std::string& text) {
    text_ += text;
    if (!text.empty()) emit_text("delta", "delta", text);
  }

  Json part() const {
    if (open_ == Kind::reasoning) return {{"type", "reasoning_text"}, {"text", text_}};
    return {{"type", "output_text"}, {"text", text_}, {"annotations", Json::array()}};
  }

  void open_item(const ReplyEvent& event) {
    close_item("completed");
    open_ = event.kind;
    if (open_ == Kind::reasoning) {
      item_ = {
          {"type", "reasoning"}, {"id", "rs_" + random_id(24)}, {"summary", Json::array()}, {"content", Json::array()}};
    } else if (open_ == Kind::content) {
      item_ = {{"type", "message"}, {"id", "msg_" + random_id(24)}, {"role", "assistant"}, {"content", Json::array()}};
    } else {
      const ToolName& tool = tools_.try_emplace(event.text, ToolName{event.text}).first->second;
      item_ = {{"type", tool.custom ? "custom_tool_call" : "function_call"},
               {"id", (tool.custom ? "ctc_" : "fc_") + random_id(24)},
               {"call_id", tool_call_id("call_", rules_, event.text, calls_++)},
               {"name", tool.name},
               {tool.custom ? "input" : "arguments", ""}};
      if (!tool.space.empty()) item_["namespace"] = tool.space;
      if (tool.custom) custom_.emplace();
    }
    item_["status"] = "in_progress";
    emit_in_item("output_item.added", {{"item", item_}});
    if (open_ != Kind::call) emit_in_item("content_part.added", {{"part", part()}});
  }

  void close_item(const char* status) {
    if (!open_) return;
    if (custom_) add_text(custom_->finish());
    const char* field = open_ != Kind::call ? "text" : custom_ ? "input" : "arguments";
    emit_text("done", field, text_);
    if (open_ == Kind::call) {
      item_[field] = text_;
    } else {
      item_["content"].push_back(part());
      emit_in_item("content_part.done", {{"part", part()}});
    }
    item_["status"] = status;
    emit_in_item("output_item.done", {{"item", item_}});
    response_["output"].push_back(std::move(item_));
    text_.clear();
    custom_.reset();
    open_.reset();
  }

  bool stream_;
  ReplyRules rules_;
  ToolNames tools_;
  ResponseStore& store_;
  std::string input_;
  MemoryLease memory_;
  Json response_;
  std::optional<Kind> open_;
  Json item_;
  std::string text_;  // of the open item
  std::optional<CustomInput> custom_;
  std::string events_;
  int64_t sequence_number_ = 0;
  size_t calls_ = 0;
  bool cut_short_ = false;
};

}  // namespace

std::string responses_error(const HttpError& error) { return to_json_text({{"error", error_object(error)}}); }

Job responses(const ApiContext& api, const HttpRequest& /*http*/, const Fields& fields) {
  for (const char* name : {"conversation", "prompt"}) {
    if (fields.has(name)) refuse(name, "'{}' is not supported", name);
  }
  if (fields.flag("background", false)) refuse("background", "'background' is not supported");
  MemoryLease memory;
  const Json items = read_input(api, fields, memory);
  ChatBody chat(fields, api.model.images.processor != nullptr);
  ToolNames tools;
  read_response_tools(fields.list("tools"), "", chat, tools);
  chat.add_instruction(fields.text("instructions").value_or(""));
  for (const Json& item : items) read_item(Fields(item, "input[]."), chat, tools);
  read_output_rules(fields, chat);
  GenerationRequest request = read_chat(api, chat.fields());
  request.max_tokens = fields.integer("max_output_tokens", 1);

  // Its id opens the stored conversation, so no client may choose it.
  Job job{"resp_" + random_id(32), fields.flag("stream", false), api.inputs.prepare(std::move(request))};
  job.writer = std::make_unique<ItemWriter>(api, job, fields, std::move(tools),
                                            fields.flag("store", true) ? to_json_text(items) : "");
  return job;
}

}  // namespace nibble
