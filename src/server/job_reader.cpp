#include "server/job_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/api_error.h"
#include "server/request_parts.h"
#include "text/grammar/token_filters.h"
#include "text/templates/chat_template.h"

namespace nibble {
namespace {

constexpr int kDefaultCompletionTokens = 16;
constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxPhraseBytes = 1024;
constexpr size_t kMaxEchoBytes = size_t{64} << 20;

// Tokenizing takes about 200 bytes of memory for each byte of text.
std::vector<int32_t> encode_bounded(const ServedModel& model, std::string_view text, bool add_special_tokens) {
  const int64_t limit = std::max(int64_t{4} << 20, int64_t{16} * model.generator.max_context());
  if (std::ssize(text) > limit) refuse("prompt", "the prompt is longer than {}", format_bytes(limit));
  return model.text.tokenizer().encode(text, add_special_tokens);
}

// A word is spelled with other tokens after a space.
TokenSequences read_bad_words(const Fields& fields, const ChatModel& text) {
  TokenSequences sequences;
  for (const std::string& word : fields.texts("bad_words", kMaxBadWords, kMaxPhraseBytes)) {
    const std::string bare = word.substr(std::min(word.find_first_not_of(' '), word.size()));
    if (bare.empty()) refuse("bad_words", "'bad_words' holds an empty word");
    for (const std::string& form : {bare, " " + bare}) sequences.push_back(text.tokenizer().encode(form, false));
  }
  return sequences;
}

// For prompts that came as tokens, or were truncated.
void add_echoes(const Tokenizer& tokenizer, Job& job) {
  size_t bytes = 0;
  for (Prompt& prompt : job.prompts) {
    if (prompt.echo.empty()) prompt.echo = tokenizer.decode(prompt.tokens);
    bytes += prompt.echo.size() * job.samples;
    if (bytes > kMaxEchoBytes) {
      refuse("echo", "the prompts, times n, are more than {} to echo", format_bytes(kMaxEchoBytes));
    }
  }
}

void check_size(const Job& job) {
  size_t tokens = 0;
  for (const Prompt& prompt : job.prompts) tokens += prompt.tokens.size() * job.samples;
  if (tokens > kMaxPromptTokensInJob) {
    refuse("prompt", "the prompts, times n, have more than {} tokens", kMaxPromptTokensInJob);
  }
  const std::optional<int> top = job.requests.front().prompt_logprobs;
  if (top && tokens * (*top + 1) > kMaxPromptLogprobs) {
    refuse("prompt_logprobs", "the request asks for more than {} log-probabilities of prompt tokens",
           kMaxPromptLogprobs);
  }
}

}  // namespace

JobReader::JobReader(const ServerOptions& options, const ServedModel& model)
    : options_(options), model_(model), end_tokens_(model.text.end_tokens(model.defaults.end_tokens)) {
  std::erase_if(end_tokens_, [&](int32_t token) { return token < 0 || token >= model.generator.vocab_size(); });
  if (model.text.has_tokenizer()) grammars_.emplace(model.text.tokenizer(), model.text.markup(), end_tokens_);
}

void JobReader::check_model_name(const Fields& fields) const {
  const std::string name = fields.text("model").value_or("");
  if (name.empty() || std::ranges::find(options_.model_names, name) != options_.model_names.end()) return;
  throw ApiError(404,
                 fmt::format("The model `{}` does not exist. This server has `{}`.", printable(name),
                             options_.model_names.front()),
                 "model");
}

std::string JobReader::render_chat(const Fields& fields) const {
  Conversation conversation;
  conversation.messages = fields.list("messages");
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

  const std::optional<std::string> own = fields.text("chat_template");
  if (!own) return model_.text.chat_template().render(std::move(conversation));
  if (!options_.trust_request_chat_template) {
    refuse("chat_template",
           "a request's own 'chat_template' needs a server started with --trust-request-chat-template");
  }
  return model_.text.compile_template(*own)->render(std::move(conversation));
}

std::vector<int32_t> JobReader::encode(const Fields& fields, std::string_view text, bool chat) const {
  const Tokenizer& tokenizer = model_.text.tokenizer();
  const int context = model_.generator.max_context();
  // What cannot fit is not worth tokenizing.
  if (!fields.has("truncate_prompt_tokens") && text.size() > context * tokenizer.longest_token_bytes()) {
    refuse(
        chat ? "messages" : "prompt",
        "This model's maximum context length is {} tokens. However, the prompt has {} bytes, which is more than that.",
        context, text.size());
  }
  return encode_bounded(model_, text, fields.flag("add_special_tokens", !chat));
}

std::vector<Prompt> JobReader::read_prompts(const Fields& fields) const {
  const Json& given = fields.get("prompt");
  constexpr std::string_view kExpected = "a string, a list of token ids, or a list of either";
  const bool echo = fields.flag("echo", false);
  const auto read_one = [&](const Json& one) {
    if (one.is_string()) {
      const auto& text = one.get_ref<const std::string&>();
      return Prompt{encode(fields, text, false), echo ? text : ""};
    }
    if (!one.is_array()) fields.refuse_value("prompt", kExpected);
    return Prompt{read_tokens(one, "prompt", model_.generator.vocab_size())};
  };
  if (!given.is_array() || given.empty() || given.front().is_number()) return {read_one(given)};
  if (given.size() * fields.integer("n", 1, kMaxSamples).value_or(1) > kMaxChoices) {
    refuse("prompt", "the number of prompts, times n, is more than {}", kMaxChoices);
  }
  std::vector<Prompt> prompts;
  for (const Json& one : given) prompts.push_back(read_one(one));
  return prompts;
}

std::optional<int> JobReader::read_logprob_count(const Fields& fields, const char* name) const {
  std::optional<int> count = fields.integer(name, -1);
  const int vocab_size = model_.generator.vocab_size();
  if (count == -1) count = vocab_size;
  if (options_.max_logprobs >= 0 && count > options_.max_logprobs) {
    refuse(name, "'{}' asks for {} log-probabilities, but --max-logprobs allows {}", name, *count,
           options_.max_logprobs);
  }
  return count > vocab_size ? vocab_size : count;
}

Job JobReader::read_common(const Fields& fields) const {
  check_model_name(fields);
  refuse_unsupported(fields);
  Job job;
  job.id = fields.text("request_id").value_or("");
  job.samples = fields.integer("n", 1, kMaxSamples).value_or(1);
  job.skip_special_tokens = fields.flag("skip_special_tokens", true);
  job.end_tokens = end_tokens_;
  job.stop_strings = fields.texts("stop", kMaxStopStrings, kMaxPhraseBytes);
  std::erase(job.stop_strings, "");
  if (!job.stop_strings.empty()) model_.text.require_tokenizer();
  job.include_stop = fields.flag("include_stop_str_in_output", false);
  job.min_tokens = fields.integer("min_tokens", 0).value_or(0);

  job.stream = fields.flag("stream", false);
  if (!job.stream && !fields.object("stream_options").empty()) {
    refuse("stream_options", "'stream_options' needs 'stream' to be true");
  }
  const Fields stream_options = fields.inner("stream_options");
  const bool forced = options_.enable_force_include_usage;
  job.final_usage = forced || stream_options.flag("include_usage", false);
  job.continuous_usage = forced || (job.final_usage && stream_options.flag("continuous_usage_stats", false));
  job.cached_token_details = options_.enable_prompt_tokens_details;
  job.echo = fields.flag("echo", false);
  job.prompt_logprobs = read_logprob_count(fields, "prompt_logprobs");
  if (job.stream && job.prompt_logprobs > 0) {
    refuse("prompt_logprobs", "'prompt_logprobs' is not available with 'stream'");
  }
  if (job.stream) job.prompt_logprobs.reset();
  job.token_ids = fields.flag("return_token_ids", false);
  job.tokens_as_ids = fields.flag("return_tokens_as_token_ids", options_.return_tokens_as_token_ids);
  return job;
}

// Truncates the prompt if asked to, and gives the most tokens that may follow it.
int JobReader::fit_to_context(const Fields& fields, const Job& job, Prompt& prompt) const {
  const char* const limit_field =
      job.chat && fields.has("max_completion_tokens") ? "max_completion_tokens" : "max_tokens";
  const char* const prompt_field = job.chat ? "messages" : "prompt";
  const bool only_scores = (job.echo && !job.chat) || job.prompt_logprobs.has_value();
  std::optional<int> asked = fields.integer(limit_field, only_scores ? 0 : 1);
  if (asked && model_.max_new_tokens_cap) asked = std::min(*asked, *model_.max_new_tokens_cap);
  const int context = model_.generator.max_context();
  const int least = asked.value_or(1);

  if (const std::optional<int> limit = fields.integer("truncate_prompt_tokens", -1)) {
    const std::string side = fields.text("truncation_side").value_or("left");
    if (side != "left" && side != "right") refuse("truncation_side", "'truncation_side' must be left or right");
    const int64_t excess = std::ssize(prompt.tokens) - (*limit < 0 ? std::max(context - least, 1) : *limit);
    if (excess > 0) {
      const auto first = side == "left" ? prompt.tokens.begin() : prompt.tokens.end() - excess;
      prompt.tokens.erase(first, first + excess);
      if (!job.chat) prompt.echo.clear();
    }
  }
  if (prompt.tokens.empty()) refuse(prompt_field, "the prompt is empty");
  const int64_t room = context - std::ssize(prompt.tokens);
  if (room < least) {
    refuse(room > 0 ? limit_field : prompt_field,
           "This model's maximum context length is {} tokens. However, you requested {} tokens ({} in the {}, {} in "
           "the completion). Shorten the prompt or lower '{}'.",
           context, prompt.tokens.size() + least, prompt.tokens.size(), prompt_field, least, limit_field);
  }
  const int usual = job.chat ? model_.defaults.max_new_tokens.value_or(context) : kDefaultCompletionTokens;
  return asked.value_or(std::min({static_cast<int>(room), usual, model_.max_new_tokens_cap.value_or(context)}));
}

// One for each choice, and null where nothing is restricted.
std::vector<FilterPointer> JobReader::make_filters(const Fields& fields, const Job& job,
                                                   const std::optional<Grammar>& grammar) const {
  const int vocab_size = model_.generator.vocab_size();
  const int choices = static_cast<int>(job.prompts.size()) * job.samples;
  const ReplyStart start = job.chat ? job.reply_rules.start : ReplyStart::content;
  std::vector<FilterPointer> filters(choices);
  if (grammar) {
    model_.text.require_tokenizer();
    filters = grammars_->compile(*grammar, start, choices);
  }
  FilterPointer allowed;
  if (fields.has("allowed_token_ids")) {
    const std::vector<int32_t> tokens = fields.tokens("allowed_token_ids", vocab_size);
    if (tokens.empty()) refuse("allowed_token_ids", "'allowed_token_ids' is empty");
    allowed = allow_only(tokens, vocab_size);
  }
  const auto bad_words = std::make_shared<const TokenSequences>(read_bad_words(fields, model_.text));
  const int budget = job.chat ? fields.integer("thinking_token_budget", -1).value_or(-1) : -1;

  for (FilterPointer& filter : filters) {
    filter = all_of({filter, allowed, bad_words->empty() ? nullptr : forbid_sequences(bad_words, vocab_size)});
    if (budget >= 0) filter = limit_reasoning(model_.text.tokenizer(), model_.text.markup(), start, budget, filter);
  }
  return filters;
}

void JobReader::add_requests(const Fields& fields, const std::optional<Grammar>& grammar, Job& job) const {
  const int vocab_size = model_.generator.vocab_size();
  Request common{
      .min_tokens = job.min_tokens,
      .sampling = read_sampling(fields, model_.defaults, vocab_size),
      .stop_tokens = fields.tokens("stop_token_ids", vocab_size),
      .logprobs = job.logprobs,
      .prompt_logprobs = job.echo && !job.chat ? std::max(job.logprobs, job.prompt_logprobs) : job.prompt_logprobs,
      .cache_salt = fields.text("cache_salt").value_or("")};
  if (common.stop_tokens.size() > kMaxStopTokens) {
    refuse("stop_token_ids", "'stop_token_ids' has more than {} tokens", kMaxStopTokens);
  }
  if (common.cache_salt.size() > kMaxPhraseBytes) {
    refuse("cache_salt", "'cache_salt' is longer than {} bytes", kMaxPhraseBytes);
  }
  // Nothing can follow the end of a grammar.
  if (!fields.flag("ignore_eos", false) || grammar) {
    common.stop_tokens.insert(common.stop_tokens.end(), end_tokens_.begin(), end_tokens_.end());
  }

  for (Prompt& prompt : job.prompts) {
    common.max_tokens = fit_to_context(fields, job, prompt);
    if (job.min_tokens > common.max_tokens) {
      refuse("min_tokens", "'min_tokens' is {}, but at most {} tokens can be generated", job.min_tokens,
             common.max_tokens);
    }
    job.requests.insert(job.requests.end(), job.samples, common);
  }
  check_size(job);
  if (job.echo && !job.chat && model_.text.has_tokenizer()) add_echoes(model_.text.tokenizer(), job);
  const std::vector<FilterPointer> filters = make_filters(fields, job, grammar);
  for (size_t choice = 0; choice < job.requests.size(); ++choice) {
    Request& request = job.requests[choice];
    request.prompt = job.prompt_of(choice).tokens;
    request.filters = {filters[choice]};
    if (request.sampling.seed) *request.sampling.seed += choice % job.samples;
  }
  if (model_.text.has_tokenizer() && (job.chat || grammar)) {
    job.marker_tokens = model_.text.markup().marker_tokens(model_.text.tokenizer(), grammar || job.reply_rules.tools);
  }
}

Job JobReader::read_completion(const Json& body) const {
  const Fields fields(body);
  Job job = read_common(fields);
  // Clients that were written for chat send false.
  if (fields.get("logprobs") != false) job.logprobs = read_logprob_count(fields, "logprobs");
  job.prompts = read_prompts(fields);
  add_requests(fields, read_output_grammar(fields), job);
  return job;
}

Job JobReader::read_chat(const Json& body) const {
  const Fields fields(body);
  Job job = read_common(fields);
  job.chat = true;
  const int top = read_logprob_count(fields, "top_logprobs").value_or(0);
  if (fields.flag("logprobs", false)) job.logprobs = top;
  if (top > 0 && !job.logprobs) refuse("top_logprobs", "'top_logprobs' needs 'logprobs' to be true");
  job.include_reasoning = fields.flag("include_reasoning", true);
  job.parallel_calls = fields.flag("parallel_tool_calls", true);

  const std::string text = render_chat(fields);
  job.prompts = {{encode(fields, text, true)}};
  const Fields last(fields.get("messages").back());
  if (job.echo && last.get("role") == "assistant" && last.get("content").is_string()) {
    job.prompts[0].echo = last.get("content");
  }

  ReplyRules& rules = job.reply_rules;
  rules.markup = model_.text.markup();
  rules.start = reply_start(rules.markup, text);
  std::optional<Grammar> grammar = read_tool_choice(fields, rules);
  if (!grammar && (grammar = read_output_grammar(fields))) rules.form = ReplyForm::verbatim;
  add_requests(fields, grammar, job);
  return job;
}

Json JobReader::tokenize(const Json& body) const {
  const Fields fields(body);
  check_model_name(fields);
  const bool chat = fields.has("messages");
  if (!chat && !fields.has("prompt")) refuse("prompt", "give 'prompt' or 'messages'");
  const Tokenizer& tokenizer = model_.text.tokenizer();
  const std::vector<int32_t> tokens =
      encode_bounded(model_, chat ? render_chat(fields) : fields.text("prompt").value_or(""),
                     fields.flag("add_special_tokens", !chat));
  Json response = {{"count", tokens.size()},
                   {"max_model_len", model_.generator.max_context()},
                   {"tokens", nullptr},
                   {"token_strs", nullptr}};
  response["tokens"] = tokens;
  if (fields.flag("return_token_strs", false)) {
    Json& spellings = response["token_strs"] = Json::array();
    for (const int32_t token : tokens) spellings.push_back(tokenizer.spelling(token));
  }
  return response;
}

Json JobReader::detokenize(const Json& body) const {
  const Fields fields(body);
  check_model_name(fields);
  if (!fields.has("tokens")) fields.refuse_value("tokens", "a list of token ids");
  const Tokenizer& tokenizer = model_.text.tokenizer();
  return {
      {"prompt", tokenizer.decode(fields.tokens("tokens", std::max(tokenizer.size(), model_.generator.vocab_size())))}};
}

}  // namespace nibble
