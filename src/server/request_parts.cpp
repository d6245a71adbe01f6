#include "server/request_parts.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>

#include "server/api_error.h"

namespace nibble {
namespace {

constexpr double kMaxScale = 1e6;
constexpr float kMinTemperature = 0.01F;  // above zero; a lower one could overflow the logits
constexpr float kMaxBias = 100;
constexpr size_t kMaxChoiceTexts = 16384;

std::vector<std::pair<int32_t, float>> read_logit_bias(const Fields& fields, int vocab_size) {
  std::vector<std::pair<int32_t, float>> biases;
  const Fields values = fields.inner("logit_bias");
  for (const auto& [key, value] : fields.object("logit_bias").items()) {
    int32_t token = -1;
    const char* const end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 || token >= vocab_size) {
      refuse("logit_bias", "'logit_bias' has the key '{}', but token ids in this vocabulary run from 0 to {}",
             printable(key, 40), vocab_size - 1);
    }
    constexpr double kAny = std::numeric_limits<float>::max();
    biases.emplace_back(token, std::clamp(values.number(key.c_str(), -kAny, kAny).value_or(0), -kMaxBias, kMaxBias));
  }
  return biases;
}

// A schema may also come as JSON text.
Json read_document(const Fields& fields, const char* name) {
  const Json& value = fields.get(name);
  return value.is_string() ? parse_body(value.get_ref<const std::string&>(), name) : value;
}

Grammar any_object(std::string_view whitespace = kUsualWhitespace) {
  return json_grammar({{"type", "object"}}, whitespace);
}

std::optional<Grammar> read_response_format(const Fields& fields) {
  if (!fields.has("response_format")) return std::nullopt;
  const Fields format = fields.inner("response_format");
  const std::optional<std::string> type = format.text("type");
  if (type == "text") return std::nullopt;
  if (type == "json_object") return any_object();
  if (type == "structural_tag") return structural_tag_grammar(fields.get("response_format"));
  if (type != "json_schema") {
    refuse("response_format.type", "'response_format.type' must be text, json_object, json_schema or structural_tag");
  }
  const Fields wrapper = format.inner("json_schema");
  if (!wrapper.has("schema")) wrapper.refuse_value("schema", "a JSON schema");
  return json_grammar(read_document(wrapper, "schema"));
}

const Json& find_tool(const Json& tools, const std::string& name) {
  for (const Json& tool : tools) {
    if (tool["function"]["name"] == name) return tool;
  }
  refuse("tool_choice", "'tool_choice' names the function '{}', which is not in 'tools'", printable(name, 100));
}

}  // namespace

void refuse_unsupported(const Fields& fields) {
  for (const char* name : {"suffix", "prompt_embeds", "logits_processors", "audio"}) {
    const Json& value = fields.get(name);
    if (value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty()) {
      refuse(name, "'{}' is not supported", name);
    }
  }
  if (fields.flag("use_beam_search", false)) refuse("use_beam_search", "beam search is not supported");
  if (fields.bits("priority").value_or(0) != 0) {
    refuse("priority", "'priority' must be 0: requests run in order of arrival");
  }
}

SamplingParams read_sampling(const Fields& fields, const GenerationDefaults& defaults, int vocab_size) {
  SamplingParams sampling{
      .temperature = fields.number("temperature", 0, kMaxScale).value_or(defaults.temperature.value_or(1)),
      .top_p = fields.number("top_p", 0, 1).value_or(defaults.top_p.value_or(1)),
      .top_k = std::max(0, fields.integer("top_k", -1).value_or(defaults.top_k.value_or(0))),
      .min_p = fields.number("min_p", 0, 1).value_or(defaults.min_p.value_or(0)),
      .seed = fields.bits("seed"),
      .presence_penalty = fields.number("presence_penalty", -2, 2).value_or(0),
      .frequency_penalty = fields.number("frequency_penalty", -2, 2).value_or(0),
      .repetition_penalty = fields.number("repetition_penalty", 1 / kMaxScale, kMaxScale)
                                .value_or(defaults.repetition_penalty.value_or(1)),
      .logit_bias = read_logit_bias(fields, vocab_size),
  };
  if (fields.has("top_p") && sampling.top_p == 0) fields.refuse_value("top_p", "above 0");
  if (sampling.temperature > 0) sampling.temperature = std::max(sampling.temperature, kMinTemperature);
  if (fields.get("seed").is_number() && fields.get("seed").get<double>() == -1) sampling.seed.reset();
  return sampling;
}

std::optional<Grammar> read_output_grammar(const Fields& fields) {
  std::vector<Grammar> grammars;
  if (std::optional<Grammar> grammar = read_response_format(fields)) grammars.push_back(std::move(*grammar));
  const Fields outputs = fields.inner("structured_outputs");
  if (outputs.flag("disable_additional_properties", false)) {
    refuse("structured_outputs",
           "'disable_additional_properties' is not supported; set additionalProperties in the schema");
  }
  const std::string whitespace = outputs.flag("disable_any_whitespace", false)
                                     ? ""
                                     : outputs.text("whitespace_pattern").value_or(std::string(kUsualWhitespace));
  if (outputs.has("json")) grammars.push_back(json_grammar(read_document(outputs, "json"), whitespace));
  if (outputs.flag("json_object", false)) grammars.push_back(any_object(whitespace));
  if (const auto pattern = outputs.text("regex")) grammars.push_back(regex_grammar(*pattern));
  if (outputs.has("choice")) {
    grammars.push_back(choice_grammar(outputs.texts("choice", kMaxChoiceTexts, kMaxGrammarBytes)));
  }
  if (const auto text = outputs.text("grammar")) grammars.push_back(written_grammar(*text));
  if (outputs.has("structural_tag")) {
    grammars.push_back(structural_tag_grammar(read_document(outputs, "structural_tag")));
  }

  if (grammars.size() > 1 || (grammars.empty() && !fields.get("structured_outputs").empty())) {
    refuse("structured_outputs",
           "give just one of 'response_format', and json, json_object, regex, choice, grammar and structural_tag in "
           "'structured_outputs'");
  }
  return grammars.empty() ? std::nullopt : std::optional(std::move(grammars[0]));
}

const Json& read_tools(const Fields& fields) {
  static const Json kNone;
  const Json& tools = fields.list("tools");
  for (const Json& tool : tools) {
    const Fields function = Fields(tool, "tools[].").inner("function");
    if (function.text("name").value_or("").empty()) function.refuse_value("name", "the function's name");
    function.object("parameters");
  }
  return tools.empty() ? kNone : tools;
}

std::optional<Grammar> read_tool_choice(const Fields& fields, ReplyRules& rules) {
  const Json& tools = read_tools(fields);
  const Json& choice = fields.get("tool_choice");
  if (choice == "none") return std::nullopt;
  if (choice.is_null() || choice == "auto") {
    if (tools.is_null()) return std::nullopt;
    if (!rules.markup.has_calls()) {
      refuse("tool_choice",
             "this model has no known way to write tool calls, so \"auto\" tool choice cannot work. Start the server "
             "with --tool-call-parser, or set 'tool_choice' to \"required\", \"none\" or a function.");
    }
    rules.tools = std::make_shared<const Json>(tools);
    return std::nullopt;
  }
  const std::optional<std::string> name =
      choice.is_object() ? fields.inner("tool_choice").inner("function").text("name") : std::nullopt;
  if (!name && choice != "required") {
    refuse(
        "tool_choice",
        R"('tool_choice' must be "none", "auto", "required" or {{"type": "function", "function": {{"name": ...}}}})");
  }
  if (tools.is_null()) refuse("tool_choice", "'tool_choice' asks for a call, but there are no 'tools'");
  rules.form = name ? ReplyForm::arguments : ReplyForm::call_list;
  rules.function = name.value_or("");
  return name ? arguments_grammar(find_tool(tools, *name))
              : call_list_grammar(tools, fields.flag("parallel_tool_calls", true));
}

}  // namespace nibble
