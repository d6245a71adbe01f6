#include "text/input_processor.h"

#include <algorithm>
#include <utility>

#include "text/grammar/call_grammar.h"
#include "text/grammar/token_filters.h"
#include "text/prompt_images.h"
#include "text/reply/calls/tool_schema.h"
#include "text/request_error.h"

namespace nibble {
namespace {

// Both over all of a request's choices.
constexpr size_t kMaxPromptTokens = size_t{1} << 24;
constexpr size_t kMaxPromptLogprobs = size_t{1} << 22;
// Unlike a filter, a bias needs no mask from the host for each token.
constexpr float kBanningBias = -1e30F;

constexpr int kUsualReplyTokens = 512;

const Json& find_tool(const Json& tools, const std::string& name) {
  for (const Json& tool : tools) {
    if (tool["function"]["name"] == name) return tool;
  }
  refuse("tool_choice", "'tool_choice' names the function '{}', which is not in 'tools'", printable(name, 100));
}

// Settles what may follow the reasoning: the request's grammar makes the model write it, and the rules read it.
void apply_tool_choice(GenerationRequest& request, ReplyRules& rules) {
  const Json& tools = request.conversation->tools;
  if (request.grammar) rules.form = ReplyForm::verbatim;
  if (request.tool_choice == ToolChoice::none) return;
  if (request.tool_choice == ToolChoice::automatic) {
    if (tools.is_null()) return;
    if (!rules.markup.has_calls()) {
      refuse("tool_choice",
             "this model has no known way to write tool calls, so \"auto\" tool choice cannot work. Start the server "
             "with --tool-call-parser, or set 'tool_choice' to \"required\", \"none\" or a function.");
    }
    rules.tools = std::make_shared<const Json>(tools);
    if (request.grammar || has_strict_tool(tools)) {
      request.grammar = answer_or_calls_grammar(request.grammar, tools, rules.markup, request.output.parallel_calls);
    }
    return;
  }
  if (tools.is_null()) refuse("tool_choice", "'tool_choice' asks for a call, but there are no 'tools'");
  const bool named = request.tool_choice == ToolChoice::named;
  rules.form = named ? ReplyForm::arguments : ReplyForm::call_list;
  rules.function = request.tool_name;
  request.grammar = named ? arguments_grammar(find_tool(tools, request.tool_name))
                          : call_list_grammar(tools, request.output.parallel_calls);
}

// A word is spelled with other tokens after a space.
TokenSequences spell_bad_words(const std::vector<std::string>& words, const ChatModel& text) {
  TokenSequences sequences;
  for (const std::string& word : words) {
    const std::string bare = word.substr(std::min(word.find_first_not_of(' '), word.size()));
    if (bare.empty()) refuse("bad_words", "'bad_words' holds an empty word");
    for (const std::string& form : {bare, " " + bare}) sequences.push_back(text.tokenizer().encode(form, false));
  }
  return sequences;
}

void check_size(const std::vector<Request>& requests) {
  size_t tokens = 0;
  for (const Request& request : requests) tokens += request.prompt.size() * request.choices;
  if (tokens > kMaxPromptTokens) refuse("prompt", "the prompts, times n, have more than {} tokens", kMaxPromptTokens);
  const std::optional<int> top = requests.front().prompt_logprobs;
  if (top && tokens * (*top + 1) > kMaxPromptLogprobs) {
    refuse("prompt_logprobs", "the request asks for more than {} log-probabilities of prompt tokens",
           kMaxPromptLogprobs);
  }
}

}  // namespace

SamplingParams default_sampling(const GenerationDefaults& defaults) {
  return {.temperature = defaults.greedy ? 0 : defaults.temperature.value_or(1),
          .top_p = defaults.top_p.value_or(1),
          .top_k = defaults.top_k.value_or(0),
          .min_p = defaults.min_p.value_or(0),
          .presence_penalty = defaults.presence_penalty.value_or(0),
          .frequency_penalty = defaults.frequency_penalty.value_or(0),
          .repetition_penalty = defaults.repetition_penalty.value_or(1)};
}

void check_priority(const Request& request, const Generator& generator) {
  if (request.priority != 0 && !generator.schedules_by_priority()) {
    refuse("priority", "'priority' must be 0 unless the server is started with --scheduling-policy priority");
  }
}

// Tokenizing takes about 200 bytes of memory for each byte of text.
void check_text_size(std::string_view text, const Generator& generator, const char* field) {
  const int64_t limit = std::max(int64_t{4} << 20, int64_t{16} * generator.max_context());
  if (std::ssize(text) > limit) refuse(field, "the prompt is longer than {}", format_bytes(limit));
}

InputProcessor::InputProcessor(const ChatModel& text, const Generator& generator, const GenerationDefaults& defaults,
                               std::optional<int> max_tokens_cap, ImageInput images)
    : text_(text),
      generator_(generator),
      defaults_(defaults),
      max_tokens_cap_(max_tokens_cap),
      images_(std::move(images)),
      end_tokens_(text.end_tokens(defaults.end_tokens)) {
  std::erase_if(end_tokens_, [&](int32_t token) { return token < 0 || token >= generator.vocab_size(); });
  if (text.has_tokenizer()) grammars_.emplace(text.tokenizer(), text.markup(), end_tokens_);
}

PreparedRequest InputProcessor::prepare(GenerationRequest request) const {
  check_priority(request.engine, generator_);
  apply_defaults(request);
  if (!request.output.stop_strings.empty()) text_.require_tokenizer();
  PreparedRequest prepared{.prompts = std::move(request.prompts),
                           .rules = {.options = request.output,
                                     .tokenizer = text_.has_tokenizer() ? &text_.tokenizer() : nullptr,
                                     .end_tokens = end_tokens_,
                                     .min_tokens = request.engine.min_tokens,
                                     .reply = {.start = ReplyStart::content}}};
  OutputRules& rules = prepared.rules;
  if (request.conversation) {
    const PromptImages images(request, images_, generator_.max_context());
    const Conversation& conversation = *request.conversation;
    const std::string begun = conversation.continue_final_message ? final_message_text(conversation.messages) : "";
    const size_t earlier_calls = conversation.count_calls();
    const std::string text = images.expand(render(request, /*for_context=*/true));
    prepared.prompts = {{.tokens = encode_for_context(request, text)}};
    request.engine.images = images.locate(prepared.prompts.front().tokens, text_.tokenizer());
    rules.reply = {.markup = text_.markup(),
                   .start = reply_start(text_.markup(), text, begun),
                   .continues = !begun.empty(),
                   .earlier_calls = earlier_calls};
    apply_tool_choice(request, rules.reply);
  }
  if (request.conversation || request.grammar) {
    rules.marker_tokens = text_.markup().marker_tokens(text_.tokenizer(), request.grammar || rules.reply.tools);
  }
  // Nothing can follow the end of a grammar.
  if (!request.ignore_eos || request.grammar) {
    request.engine.stop_tokens.insert(request.engine.stop_tokens.end(), end_tokens_.begin(), end_tokens_.end());
  }

  for (Prompt& prompt : prepared.prompts) {
    if (prompt.text) prompt.tokens = encode_for_context(request, *prompt.text);
    Request& one = prepared.requests.emplace_back(request.engine);
    one.max_tokens = fit_to_context(request, prompt);
    one.prompt = prompt.tokens;
    if (request.min_tokens > one.max_tokens) {
      refuse("min_tokens", "'min_tokens' is {}, but at most {} tokens can be generated", one.min_tokens,
             one.max_tokens);
    }
    one.min_tokens = std::min(one.min_tokens, one.max_tokens);
  }
  check_size(prepared.requests);
  add_filters(request, prepared);
  return prepared;
}

std::vector<int32_t> InputProcessor::tokenize(GenerationRequest request) const {
  text_.require_tokenizer();
  if (!request.conversation) return encode(request, request.prompts.at(0).text.value());
  const PromptImages images(request, images_, generator_.max_context());
  return encode(request, images.expand(render(request, /*for_context=*/false)));
}

// What the generation config asks of every request. A token that the model lacks needs no ban.
void InputProcessor::apply_defaults(GenerationRequest& request) const {
  request.engine.min_tokens = request.min_tokens.value_or(defaults_.min_new_tokens);
  if (request.output.stop_strings.empty() && text_.has_tokenizer()) {
    request.output.stop_strings = defaults_.stop_strings;
  }
  const auto add_bias = [&](int32_t token, float bias) {
    if (token < generator_.vocab_size()) request.engine.sampling.logit_bias.emplace_back(token, bias);
  };
  for (const auto& [token, bias] : defaults_.token_biases) add_bias(token, bias);
  for (const int32_t token : defaults_.suppress_tokens) add_bias(token, kBanningBias);
  for (const std::vector<int32_t>& word : defaults_.bad_words) {
    // As in transformers, a bad word never keeps a reply from ending.
    if (word.size() == 1 && std::ranges::count(end_tokens_, word[0]) == 0) add_bias(word[0], kBanningBias);
  }
}

// Leaves only the tools in the request's conversation, which may be too large to copy.
std::string InputProcessor::render(GenerationRequest& request, bool for_context) const {
  Conversation conversation = std::exchange(*request.conversation, {.tools = request.conversation->tools});
  const auto fits = [&](std::string_view text) {
    const int context = generator_.max_context();
    const int asked = request.max_tokens.value_or(context);
    const int reply = asked < context ? asked : std::min(context / 2, kUsualReplyTokens);
    return !for_context || std::ssize(encode(request, text)) + reply <= context;
  };
  if (!request.chat_template) return text_.chat_template().render(std::move(conversation), fits);
  return text_.compile_template(*request.chat_template)->render(std::move(conversation), fits);
}

std::vector<int32_t> InputProcessor::encode(const GenerationRequest& request, std::string_view text) const {
  check_text_size(text, generator_, "prompt");
  return text_.tokenizer().encode(text, request.add_special_tokens.value_or(!request.conversation));
}

// What cannot fit is not worth tokenizing.
std::vector<int32_t> InputProcessor::encode_for_context(const GenerationRequest& request, std::string_view text) const {
  const int context = generator_.max_context();
  if (!request.truncate_to && text.size() > context * text_.tokenizer().longest_token_bytes()) {
    throw ContextOverflow(fmt::format("This model's maximum context length is {} tokens. However, the prompt has {} "
                                      "bytes, which is more than that.",
                                      context, text.size()),
                          request.prompt_field);
  }
  return encode(request, text);
}

// Truncates the prompt if asked to, and gives the most tokens that may follow it.
int InputProcessor::fit_to_context(const GenerationRequest& request, Prompt& prompt) const {
  const int context = generator_.max_context();
  const int cap = max_tokens_cap_.value_or(std::numeric_limits<int>::max());
  const int least = request.max_tokens ? std::min(*request.max_tokens, cap) : 1;
  if (const std::optional<int> limit = request.truncate_to) {
    const int64_t excess = std::ssize(prompt.tokens) - (*limit < 0 ? std::max(context - least, 1) : *limit);
    if (excess > 0) {
      const auto first = request.truncate_right ? prompt.tokens.end() - excess : prompt.tokens.begin();
      prompt.tokens.erase(first, first + excess);
      prompt.text.reset();
    }
  }
  if (prompt.tokens.empty()) refuse(request.prompt_field, "the prompt is empty");
  const int64_t room = context - std::ssize(prompt.tokens);
  if (room < std::min(least, 1)) {
    throw ContextOverflow(fmt::format("This model's maximum context length is {} tokens. However, you requested {} "
                                      "tokens in the {}, which leaves no room for a reply. Shorten the prompt.",
                                      context, prompt.tokens.size(), request.prompt_field),
                          request.prompt_field);
  }
  return std::min({static_cast<int>(room), request.max_tokens.value_or(request.default_max_tokens), cap});
}

void InputProcessor::add_filters(const GenerationRequest& request, PreparedRequest& prepared) const {
  const int vocab_size = generator_.vocab_size();
  const int choices = request.engine.choices;
  const int total = choices * static_cast<int>(prepared.requests.size());
  const ReplyStart start = prepared.rules.reply.start;
  const std::vector<FilterPointer> grammars =
      request.grammar ? grammars_->compile(*request.grammar, start, total) : std::vector<FilterPointer>(total);
  const FilterPointer allowed =
      request.allowed_tokens.empty() ? nullptr : allow_only(request.allowed_tokens, vocab_size);
  const auto bad_words = std::make_shared<TokenSequences>(spell_bad_words(request.bad_words, text_));
  std::ranges::copy_if(defaults_.bad_words, std::back_inserter(*bad_words), [](auto& word) { return word.size() > 1; });
  const std::vector<int32_t>& not_first = defaults_.begin_suppress_tokens;

  ReplyStart budget_start = start;
  for (int i = 0; i < total; ++i) {
    FilterPointer filter =
        all_of({grammars[i], allowed, bad_words->empty() ? nullptr : forbid_sequences(bad_words, vocab_size),
                not_first.empty() ? nullptr : forbid_at_start(not_first, vocab_size)});
    if (request.reasoning_budget) {
      // A bare prompt can open reasoning too, though its reply is not sorted.
      if (!request.conversation && i % choices == 0) {
        budget_start = reply_start(text_.markup(), text_.tokenizer().decode(prepared.prompts[i / choices].tokens));
      }
      filter = limit_reasoning(text_.tokenizer(), text_.markup(), budget_start, *request.reasoning_budget, filter);
    }
    prepared.requests[i / choices].filters.push_back(std::move(filter));
  }
}

}  // namespace nibble
