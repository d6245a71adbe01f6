#include "server/api/request/openai_request.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "server/api/request/chat_body.h"
#include "server/api/request/output_grammar.h"
#include "text/prompt_images.h"

namespace nibble {
namespace {

constexpr double kMaxScale = 1e6;
constexpr float kMinTemperature = 0.01F;  // above zero; a lower one could overflow the logits
constexpr float kMaxBias = 100;
constexpr int kMaxChoicesPerPrompt = 128;
constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxPhraseBytes = 1024;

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

// Fields that would change the result, and that are not implemented.
void refuse_unsupported(const Fields& fields) {
  for (const char* name :
       {"suffix", "prompt_embeds", "logits_processors", "audio", "logprob_token_ids", "repetition_detection"}) {
    if (is_given(fields, name)) refuse(name, "'{}' is not supported", name);
  }
  if (fields.flag("use_beam_search", false)) refuse("use_beam_search", "beam search is not supported");
  if (fields.flag("watermarking", false)) refuse("watermarking", "'watermarking' is not supported");
  if (fields.has("web_search_options")) refuse("web_search_options", "this server cannot search the web");
  if (fields.integer("best_of", 0) > fields.integer("n", 1, kMaxChoicesPerPrompt).value_or(1)) {
    refuse("best_of", "a 'best_of' above 'n' is not supported; ask for that many choices, with 'logprobs'");
  }
  for (const Json& modality : fields.list("modalities")) {
    if (modality != "text") refuse("modalities", "'modalities' may hold only \"text\"");
  }
}

SamplingParams read_sampling(const Fields& fields, const SamplingParams& defaults, int vocab_size) {
  SamplingParams sampling{
      .temperature = fields.number("temperature", 0, kMaxScale).value_or(defaults.temperature),
      .top_p = fields.number("top_p", 0, 1).value_or(defaults.top_p),
      .top_k = std::max(0, fields.integer("top_k", -1).value_or(defaults.top_k)),
      .min_p = fields.number("min_p", 0, 1).value_or(defaults.min_p),
      .seed = fields.bits("seed"),
      .presence_penalty = fields.number("presence_penalty", -2, 2).value_or(defaults.presence_penalty),
      .frequency_penalty = fields.number("frequency_penalty", -2, 2).value_or(defaults.frequency_penalty),
      .repetition_penalty =
          fields.number("repetition_penalty", 1 / kMaxScale, kMaxScale).value_or(defaults.repetition_penalty),
      .logit_bias = read_logit_bias(fields, vocab_size),
  };
  if (fields.has("top_p") && sampling.top_p == 0) fields.refuse_value("top_p", "above 0");
  if (sampling.temperature > 0) sampling.temperature = std::max(sampling.temperature, kMinTemperature);
  if (fields.get("seed").is_number() && fields.get("seed").get<double>() == -1) sampling.seed.reset();
  return sampling;
}

// A checked list, or null.
Json read_tools(const Fields& fields) {
  Json tools = fields.list("tools");
  if (uses_functions(fields)) {
    if (!tools.empty()) refuse("functions", "give 'tools' or 'functions', not both");
    for (const Json& function : fields.list("functions")) {
      tools.push_back({{"type", "function"}, {"function", function}});
    }
  }
  for (Json& tool : tools) {
    const Fields function = Fields(tool, "tools[].").inner("function");
    if (function.text("name").value_or("").empty()) function.refuse_value("name", "the function's name");
    function.object("parameters");
    if (function.flag("strict", false)) tool["function"]["strict"] = true;
  }
  if (tools.empty()) tools = nullptr;
  return tools;
}

// Templates know only the tool_calls and the role "tool" that replaced function_call and the role "function".
void restate_function_messages(Json& messages) {
  int calls = 0;
  // Nine letters and digits suit every template.
  const auto call_id = [&] { return fmt::format("call{:05}", calls); };
  for (Json& message : messages) {
    const Fields fields(message, "messages[].");
    if (fields.has("function_call") && fields.get("tool_calls").empty()) {
      ++calls;
      const Json call = {{"id", call_id()}, {"type", "function"}, {"function", fields.object("function_call")}};
      message["tool_calls"] = Json::array({call});
      message.erase("function_call");
    } else if (fields.get("role") == "function" && calls > 0) {
      message["role"] = "tool";
      message["tool_call_id"] = call_id();
    }
  }
}

void read_tool_choice(const Fields& fields, GenerationRequest& request) {
  const bool older = fields.has("function_call") && !fields.has("tool_choice");
  const Json& choice = fields.get(older ? "function_call" : "tool_choice");
  std::optional<std::string> name;
  if (choice.is_object()) {
    name = (older ? fields.inner("function_call") : fields.inner("tool_choice").inner("function")).text("name");
  }
  if (name) {
    request.tool_choice = ToolChoice::named;
    request.tool_name = *name;
  } else if (choice == "required") {
    request.tool_choice = ToolChoice::required;
  } else if (choice == "auto" || choice.is_null()) {
    request.tool_choice = ToolChoice::automatic;
  } else if (choice != "none") {
    if (older) refuse("function_call", R"('function_call' must be "none", "auto" or {{"name": ...}})");
    refuse(
        "tool_choice",
        R"('tool_choice' must be "none", "auto", "required" or {{"type": "function", "function": {{"name": ...}}}})");
  }
}

void replace_media_in_results(Json& messages, bool keeps_images) {
  for (Json& message : messages) {
    const Fields fields(message, "messages[].");
    if (fields.get("role") != "tool" || !fields.get("content").is_array()) continue;
    for (Json& part : message["content"]) {
      if (keeps_images && is_image_part(part)) continue;
      if (part.is_object() && !part.contains("text")) part = {{"type", "text"}, {"text", kUnseenMedia}};
    }
  }
}

bool has_images(const Json& messages) {
  return std::ranges::any_of(messages, [](const Json& message) {
    return message.contains("content") && std::ranges::any_of(message["content"], is_image_part);
  });
}

Request read_engine_fields(const ServedModel& model, const Fields& fields) {
  const int vocab_size = model.generator.vocab_size();
  Request request{.choices = fields.integer("n", 1, kMaxChoicesPerPrompt).value_or(1),
                  .sampling = read_sampling(fields, default_sampling(model.defaults), vocab_size),
                  .stop_tokens = fields.tokens("stop_token_ids", vocab_size)};
  read_scheduling(fields, request);
  if (request.stop_tokens.size() > kMaxStopTokens) {
    refuse("stop_token_ids", "'stop_token_ids' has more than {} tokens", kMaxStopTokens);
  }
  return request;
}

}  // namespace

bool is_given(const Fields& fields, const char* name) {
  const Json& value = fields.get(name);
  return value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty();
}

void read_scheduling(const Fields& fields, Request& request) {
  request.priority = fields.integer64("priority").value_or(0);
  request.cache_salt = fields.text("cache_salt").value_or("");
  if (request.cache_salt.size() > kMaxPhraseBytes) {
    refuse("cache_salt", "'cache_salt' is longer than {} bytes", kMaxPhraseBytes);
  }
}

bool truncates_right(const Fields& fields, bool by_default) {
  const std::string side = fields.text("truncation_side").value_or(by_default ? "right" : "left");
  if (side != "left" && side != "right") refuse("truncation_side", "'truncation_side' must be left or right");
  return side == "right";
}

bool uses_functions(const Fields& fields) { return !fields.list("functions").empty(); }

GenerationRequest read_generation(const ApiContext& api, const Fields& fields) {
  refuse_unsupported(fields);
  GenerationRequest request;
  request.engine = read_engine_fields(api.model, fields);
  request.add_special_tokens = fields.flag("add_special_tokens");
  request.truncate_to = fields.integer("truncate_prompt_tokens", -1);
  if (request.truncate_to) request.truncate_right = truncates_right(fields, false);
  request.min_tokens = fields.integer("min_tokens", 0);
  if (const auto budget = fields.integer("thinking_token_budget", -1); budget >= 0) request.reasoning_budget = budget;
  request.ignore_eos = fields.flag("ignore_eos", false);
  request.allowed_tokens = fields.tokens("allowed_token_ids", api.model.generator.vocab_size());
  if (fields.has("allowed_token_ids") && request.allowed_tokens.empty()) {
    refuse("allowed_token_ids", "'allowed_token_ids' is empty");
  }
  request.bad_words = fields.texts("bad_words", kMaxBadWords, kMaxPhraseBytes);
  request.output.skip_special_tokens = fields.flag("skip_special_tokens", api.model.defaults.skip_special_tokens);
  request.output.stop_strings = fields.texts("stop", kMaxStopStrings, kMaxPhraseBytes);
  std::erase(request.output.stop_strings, "");
  request.output.include_stop = fields.flag("include_stop_str_in_output", false);
  return request;
}

std::optional<int> read_max_tokens(const Fields& fields, int least) {
  return fields.integer(fields.has("max_completion_tokens") ? "max_completion_tokens" : "max_tokens", least);
}

OpenAiFormat read_format(const ApiContext& api, const Fields& fields) {
  OpenAiFormat format{.model_name = model_name_in_reply(api, fields), .stream = fields.flag("stream", false)};
  if (!format.stream && !fields.object("stream_options").empty()) {
    refuse("stream_options", "'stream_options' needs 'stream' to be true");
  }
  const Fields stream_options = fields.inner("stream_options");
  const bool forced = api.options.enable_force_include_usage;
  format.final_usage = forced || stream_options.flag("include_usage", false);
  format.continuous_usage = forced || (format.final_usage && stream_options.flag("continuous_usage_stats", false));
  format.cached_token_details = api.options.enable_prompt_tokens_details;
  format.echo = fields.flag("echo", false);
  format.prompt_logprobs = read_logprob_count(api, fields, "prompt_logprobs");
  if (format.stream && format.prompt_logprobs > 0) {
    refuse("prompt_logprobs", "'prompt_logprobs' is not available with 'stream'");
  }
  if (format.stream) format.prompt_logprobs.reset();
  format.token_ids = fields.flag("return_token_ids", false);
  format.tokens_as_ids = fields.flag("return_tokens_as_token_ids", api.options.return_tokens_as_token_ids);
  return format;
}

std::optional<int> read_logprob_count(const ApiContext& api, const Fields& fields, const char* name) {
  std::optional<int> count = fields.integer(name, -1);
  const int vocab_size = api.model.generator.vocab_size();
  if (count == -1) count = vocab_size;
  if (api.options.max_logprobs >= 0 && count > api.options.max_logprobs) {
    refuse(name, "'{}' asks for {} log-probabilities, but --max-logprobs allows {}", name, *count,
           api.options.max_logprobs);
  }
  return count > vocab_size ? vocab_size : count;
}

void read_conversation(const ApiContext& api, const Fields& fields, GenerationRequest& request) {
  request.prompt_field = "messages";
  Conversation& conversation = request.conversation.emplace();
  conversation.messages = fields.list("messages");
  restate_function_messages(conversation.messages);
  replace_media_in_results(conversation.messages, api.model.images.processor != nullptr);
  if (is_given(fields, "mm_processor_kwargs") && has_images(conversation.messages)) {
    refuse("mm_processor_kwargs", "'mm_processor_kwargs' is not supported. Serve with --mm-processor-kwargs");
  }
  conversation.tools = read_tools(fields);
  conversation.documents = fields.list("documents");
  conversation.continue_final_message = fields.flag("continue_final_message", false);
  conversation.add_generation_prompt = fields.flag("add_generation_prompt", !conversation.continue_final_message);
  if (conversation.continue_final_message && conversation.add_generation_prompt) {
    refuse("continue_final_message", "'continue_final_message' and 'add_generation_prompt' cannot both be true");
  }
  if (const std::optional<std::string> effort = fields.text("reasoning_effort")) {
    conversation.variables["reasoning_effort"] = *effort;
    conversation.variables["enable_thinking"] = *effort != "none";
  }
  if (fields.has("chat_template_kwargs")) conversation.variables.update(fields.object("chat_template_kwargs"));

  request.chat_template = fields.text("chat_template");
  if (request.chat_template && !api.options.trust_request_chat_template) {
    refuse("chat_template",
           "a request's own 'chat_template' needs a server started with --trust-request-chat-template");
  }
}

GenerationRequest read_chat(const ApiContext& api, const Fields& fields) {
  GenerationRequest request = read_generation(api, fields);
  request.output.parallel_calls = fields.flag("parallel_tool_calls", true) && !uses_functions(fields);
  read_conversation(api, fields, request);
  read_tool_choice(fields, request);
  if (request.tool_choice != ToolChoice::required && request.tool_choice != ToolChoice::named) {
    request.grammar = read_output_grammar(fields);
  }
  request.default_max_tokens = api.model.defaults.max_new_tokens.value_or(request.default_max_tokens);
  return request;
}

}  // namespace nibble
