#include "text/chat_model.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/os/text_file.h"
#include "base/strings.h"
#include "models/tokenizer_class.h"
#include "text/reply/markup.h"
#include "text/templates/chat_template.h"
#include "text/tokenizer_config.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// A dangling link counts, so that an incomplete download is reported as one.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Json read_object_if_present(const fs::path& path) {
  if (!is_present(path)) return Json::object();
  Json object = read_json_file(path);
  if (!object.is_object()) fail("{} holds {}, but should hold an object", path.string(), object.type_name());
  return object;
}

// With what transformers takes from the other files: "added_tokens" and "model_type", and sentence-transformers
// "lowercase".
Json read_tokenizer_config(const fs::path& folder) {
  Json config = read_object_if_present(folder / "tokenizer_config.json");
  // Older checkpoints keep their special tokens in a file of their own, which then wins.
  const bool legacy = !config.contains("added_tokens_decoder");
  const Json special_tokens = read_object_if_present(folder / "special_tokens_map.json");
  for (const auto& [name, token] : special_tokens.items()) {
    if (legacy || config[name].is_null()) config[name] = token;
  }
  if (legacy) config["added_tokens"] = read_object_if_present(folder / "added_tokens.json");
  config["model_type"] = read_object_if_present(folder / "config.json").value("model_type", Json());
  config["lowercase"] = read_object_if_present(folder / "sentence_bert_config.json").value("do_lower_case", Json());
  return config;
}

// A tiktoken.model does not say how text is split, so it serves only the class whose way is known.
fs::path tokenizer_file(const fs::path& folder, const Json& config) {
  const bool by_ranks = !is_present(folder / "tokenizer.json") && tokenizer_class(config) == kTiktokenClass;
  return folder / (by_ranks ? "tiktoken.model" : "tokenizer.json");
}

struct TemplateSources {
  std::string plain;
  std::string for_tools;
};

// One template, or several by name, as a list or as an object.
TemplateSources read_template_field(const Json& config) {
  const Json field = config.value("chat_template", Json());
  if (!field.is_structured()) return {.plain = token_text(field)};
  TemplateSources sources;
  for (const auto& [key, entry] : field.items()) {
    const std::string name = entry.contains("name") ? token_text(entry["name"]) : key;
    const std::string source = token_text(entry.contains("template") ? entry["template"] : entry);
    if (name == "default" || field.size() == 1) sources.plain = source;
    if (name == "tool_use") sources.for_tools = source;
  }
  return sources;
}

TemplateSources read_templates(const fs::path& folder, const Json& config, const std::string& chosen) {
  if (!chosen.empty()) {
    if (is_present(chosen)) return {.plain = read_text_file(chosen)};
    if (contains(chosen, "{")) return {.plain = chosen};
    fail("--chat-template {} is neither a file nor a template", printable(chosen));
  }
  if (const fs::path file = folder / "chat_template.jinja"; is_present(file)) {
    const fs::path for_tools = folder / "additional_chat_templates" / "tool_use.jinja";
    return {read_text_file(file), is_present(for_tools) ? read_text_file(for_tools) : ""};
  }
  const TemplateSources sources = read_template_field(config);
  return sources.plain.empty() ? read_template_field(read_object_if_present(folder / "chat_template.json")) : sources;
}

Json template_variables(const Json& config, const std::string& keywords) {
  Json variables = Json::object();
  for (const Json& names : {config, config.value("extra_special_tokens", Json())}) {
    for (const auto& [name, token] : names.items()) {
      if (name.ends_with("_token") && !token_text(token).empty()) variables[name] = token_text(token);
    }
  }
  if (keywords.empty()) return variables;
  const Json given = parse_json(keywords, "--default-chat-template-kwargs");
  if (!given.is_object()) fail_usage("--default-chat-template-kwargs must be a JSON object, not {}", given.type_name());
  variables.update(given);
  return variables;
}

ContentFormat content_format(std::string_view name) {
  if (name == "auto") return ContentFormat::automatic;
  if (name == "string") return ContentFormat::string;
  if (name == "openai") return ContentFormat::parts;
  fail_usage("--chat-template-content-format {} is not known; give auto, string or openai", printable(name));
}

CallForm call_form(const Markup& markup) {
  if (markup.calls == &kHermesCalls) return {.open = "<tool_call>\n", .close = "\n</tool_call>", .is_parsed = true};
  if (markup.calls == &kListedCalls) return {.open = "<|tool_call|>[", .close = "]", .is_parsed = true};
  if (markup.calls == &kEnclosedListCalls) return {.open = "<TOOLCALL>[", .close = "]</TOOLCALL>", .is_parsed = true};
  if (markup.calls == &kPythonLineCalls) {
    return {.open = "<function_calls>", .close = "</function_calls>", .is_parsed = true};
  }
  return {.open = "", .close = "", .is_parsed = markup.calls == &kBareCalls};
}

Customs customs_of(const Markup& markup, std::string_view source, bool sorted_tools) {
  return {.sorted_tools = sorted_tools,
          .numbered_call_ids = markup.calls != nullptr && markup.calls->ids == CallIds::numbered,
          .calls_as_metadata =
              markup.calls == &kNamedTurnCalls && contains(source, "metadata") && !contains(source, "tool_calls")};
}

}  // namespace

struct ChatModel::State {
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  std::string template_fault;
  Json variables;
  ContentFormat format = ContentFormat::automatic;
  Markup markup;
  std::string end_of_sequence;
  bool sorts_tools = false;
};

ChatModel::ChatModel(const fs::path& folder, const ChatOptions& options, bool with_tokenizer)
    : state_(std::make_unique<State>()) {
  const Json config = read_tokenizer_config(folder);
  if (const fs::path file = tokenizer_file(folder, config); with_tokenizer && is_present(file)) {
    state_->tokenizer.emplace(file, config);
  }
  state_->end_of_sequence = token_text(config.value("eos_token", Json()));
  state_->sorts_tools = tokenizer_class(config) == kTiktokenClass;
  state_->variables = template_variables(config, options.template_kwargs);
  state_->format = content_format(options.content_format);

  const TemplateSources sources = read_templates(folder, config, options.chat_template);
  state_->markup = choose_markup(sources.plain + sources.for_tools, has_tokenizer() ? &tokenizer() : nullptr,
                                 options.tool_call_parser, options.reasoning_parser);
  if (sources.plain.empty()) return;
  try {
    state_->chat_template.emplace(sources.plain, sources.for_tools, state_->variables, state_->format,
                                  call_form(markup()), customs_of(markup(), sources.plain, state_->sorts_tools));
    if (state_->chat_template->is_selective()) {
      state_->template_fault =
          "the chat template leaves out some turns of a plain chat, and the model will not see those.";
    }
  } catch (const Error& error) {
    if (!options.chat_template.empty()) throw;
    state_->template_fault = fmt::format("{}. Give another with --chat-template.", error.what());
  }
}

ChatModel::~ChatModel() = default;

bool ChatModel::has_tokenizer() const { return state_->tokenizer.has_value(); }

bool ChatModel::has_template() const { return state_->chat_template.has_value(); }

const std::string& ChatModel::template_fault() const { return state_->template_fault; }

const Tokenizer& ChatModel::tokenizer() const {
  require_tokenizer();
  return *state_->tokenizer;
}

void ChatModel::require_tokenizer() const {
  if (has_tokenizer()) return;
  fail(
      "the model has no tokenizer.json, nor a tiktoken.model with the tokenizer_class {}, so it takes and gives only "
      "token ids. Name a folder that has one with --tokenizer. transformers writes tokenizer.json from older files: "
      "AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR)",
      kTiktokenClass);
}

const ChatTemplate& ChatModel::chat_template() const {
  require_template();
  return *state_->chat_template;
}

void ChatModel::require_template() const {
  if (has_template()) return;
  if (!template_fault().empty()) fail("{}", template_fault());
  fail(
      "the model has no chat template in chat_template.jinja or tokenizer_config.json, so it may be a base model. Give "
      "one with --chat-template, or ask for plain completions.");
}

std::unique_ptr<ChatTemplate> ChatModel::compile_template(std::string_view source) const {
  return std::make_unique<ChatTemplate>(source, "", state_->variables, state_->format, call_form(markup()),
                                        customs_of(markup(), source, state_->sorts_tools));
}

const Markup& ChatModel::markup() const { return state_->markup; }

std::vector<int32_t> ChatModel::end_tokens(std::vector<int32_t> configured) const {
  if (!has_tokenizer()) return configured;
  std::vector<std::string_view> names = {state_->end_of_sequence};
  if (const MessageSyntax* messages = markup().messages()) {
    names.insert(names.end(), messages->last_ends.begin(), messages->last_ends.end());
  }
  for (const std::string_view name : names) {
    const std::optional<int32_t> token = tokenizer().find_added(name);
    if (token && std::ranges::find(configured, *token) == configured.end()) configured.push_back(*token);
  }
  return configured;
}

}  // namespace nibble
