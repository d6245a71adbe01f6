#include "text/pooling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/strings.h"
#include "text/input_processor.h"
#include "text/request_error.h"

namespace nibble {
namespace {

// Of all a request's inputs, with a query counted once for each of its documents.
constexpr size_t kMaxTextBytes = size_t{64} << 20;

// What Qwen3-Reranker was trained on. Its first releases, and the quantized ones made from them, have no template for
// it.
constexpr std::string_view kYesOrNoPrompt =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    "provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: {}\n"
    "<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
constexpr std::string_view kUsualInstruction =
    "Given a web search query, retrieve relevant passages that answer the query";
constexpr std::string_view kTurnStart = "<|im_start|>";
constexpr std::string_view kTurnEnd = "<|im_end|>";

double dot(std::span<const float> first, std::span<const float> second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
}

// Never 0, as in PyTorch's normalize.
double length_of(std::span<const float> row) { return std::max(std::sqrt(dot(row, row)), 1e-12); }

}  // namespace

PoolingInputs::PoolingInputs(const ChatModel& text, const Generator& generator, const TaskRules& task,
                             PoolingOptions options)
    : text_(text),
      generator_(generator),
      task_(task),
      options_(std::move(options)),
      fitting_{generator.max_context(), options_.truncate_left, options_.add_special_tokens} {
  check_priority(options_.engine, generator);
  options_.engine.max_tokens = 0;
  if (options_.truncate_to >= 0) fitting_.max_tokens = std::min(fitting_.max_tokens, *options_.truncate_to);
  if (options_.instruction.empty()) options_.instruction = task.prompt;
}

void PoolingInputs::count(std::string_view text) {
  check_text_size(text, generator_, options_.field);
  bytes_ += text.size();
  if (bytes_ > kMaxTextBytes) {
    refuse(options_.field, "the inputs hold more than {} of text", format_bytes(kMaxTextBytes));
  }
}

void PoolingInputs::add(Segments segments) {
  const size_t index = prepared_.requests.size();
  if (segments.tokens.empty()) refuse(options_.field, "input {} has no tokens", index);
  if (options_.truncate_to >= 0 && std::ssize(segments.tokens) > options_.truncate_to) {
    refuse("truncate_prompt_tokens", "'truncate_prompt_tokens' is {}, but the tokens around input {} alone are {}",
           *options_.truncate_to, index, segments.tokens.size());
  }
  if (std::ssize(segments.tokens) > generator_.max_context()) {
    throw ContextOverflow(fmt::format("This model's maximum context length is {} tokens. However, input {} has {}. "
                                      "Shorten it, or set 'truncate_prompt_tokens'.",
                                      generator_.max_context(), index, segments.tokens.size()),
                          options_.field);
  }
  Request& request = prepared_.requests.emplace_back(options_.engine);
  request.prompt = std::move(segments.tokens);
  request.second_segment = segments.second;
}

void PoolingInputs::add_text(std::string_view text) {
  count(text);
  add(text_.tokenizer().encode_to_fit(task_.prompt + std::string(text), std::nullopt, fitting_));
}

void PoolingInputs::add_tokens(std::vector<int32_t> tokens) {
  if (const int64_t excess = std::ssize(tokens) - fitting_.max_tokens; options_.truncate_to && excess > 0) {
    const auto first = fitting_.cut_left ? tokens.begin() : tokens.end() - excess;
    tokens.erase(first, first + excess);
  }
  add({std::move(tokens)});
}

std::string PoolingInputs::shortened(std::string_view text, int tokens) {
  if (tokens == 0) return std::string(text);
  count(text);
  const std::vector<int32_t> all = text_.tokenizer().encode(text, false);
  return std::ssize(all) <= tokens ? std::string(text) : text_.tokenizer().decode(std::span(all).first(tokens));
}

// A client that writes the prompt itself closes the user's turn after the document.
int64_t PoolingInputs::suffix_tokens(std::span<const int32_t> prompt) const {
  constexpr size_t kMaxSuffixTokens = 64;
  const std::optional<int32_t> turn_end = text_.tokenizer().find_added(kTurnEnd);
  if (pair_form_ != PairForm::joined || !turn_end) return suffix_tokens_;
  const auto tail = prompt.last(std::min(prompt.size(), kMaxSuffixTokens));
  const auto found = std::find(tail.rbegin(), tail.rend(), *turn_end);
  return found == tail.rend() ? suffix_tokens_ : found - tail.rbegin() + 1;
}

void PoolingInputs::add_pair(std::string_view query, std::string_view document) {
  for (const std::string_view text : {query, document, std::string_view(options_.instruction)}) count(text);
  if (!task_.decoder) {
    return add(text_.tokenizer().encode_to_fit(task_.prompt + std::string(query), document, fitting_));
  }
  if (!pair_form_) settle_pair_form(query);
  std::vector<int32_t> tokens = encode_pair(query, document);
  // The verdict follows the prompt's last words, so it is the document that loses its end.
  const int64_t cuttable = std::ssize(tokens) - std::min(suffix_tokens(tokens), std::ssize(tokens));
  if (const int64_t excess = std::min(std::ssize(tokens) - fitting_.max_tokens, cuttable); excess > 0) {
    const auto first = tokens.begin() + (fitting_.cut_left ? 0 : cuttable - excess);
    tokens.erase(first, first + excess);
  }
  add({std::move(tokens)});
}

// Many chat templates pass on any role by its name, and a model has never seen these two that way.
bool PoolingInputs::template_is_for_pairs() const {
  if (!text_.has_template()) return false;
  const auto shows = [&](const char* role, std::string_view probe) {
    Conversation pair;
    pair.messages = {{{"role", "query"}, {"content", "7c1f-query"}}, {{"role", role}, {"content", "7c1f-text"}}};
    try {
      return contains(text_.chat_template().render(std::move(pair)), probe);
    } catch (const Error&) {
      return false;
    }
  };
  return shows("document", "7c1f-query") && shows("document", "7c1f-text") &&
         (task_.has_pair_template || !shows("7c1f-role", "7c1f-role"));
}

void PoolingInputs::settle_pair_form(std::string_view query) {
  pair_form_ = PairForm::joined;
  if (query.starts_with(kTurnStart)) return;
  if (template_is_for_pairs()) {
    pair_form_ = PairForm::templated;
  } else if (task_.answers_yes_or_no && text_.tokenizer().find_added(kTurnStart)) {
    pair_form_ = PairForm::yes_or_no;
  } else if (options_.instruction != task_.prompt) {
    refuse("instruction",
           "this model has no template for pairs that could hold 'instruction'. Give one with --chat-template");
  }
  const std::vector<int32_t> one = encode_pair("a", "b");
  const std::vector<int32_t> other = encode_pair("a", "c");
  suffix_tokens_ = std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first - one.rbegin();
}

std::string PoolingInputs::write_pair(std::string_view query, std::string_view document) const {
  const std::string& instruction = options_.instruction;
  if (pair_form_ == PairForm::joined) return fmt::format("{}{}", query, document);
  if (pair_form_ == PairForm::yes_or_no) {
    return fmt::format(kYesOrNoPrompt, instruction.empty() ? kUsualInstruction : instruction, query, document);
  }
  // Templates for sentence-transformers take the instruction as a message, and those for vLLM as a variable.
  Conversation pair{.variables = options_.template_variables, .add_generation_prompt = task_.adds_generation_prompt};
  if (!instruction.empty()) {
    pair.messages.push_back({{"role", "system"}, {"content", instruction}});
    pair.variables["instruction"] = instruction;
  }
  pair.messages.push_back({{"role", "query"}, {"content", query}});
  pair.messages.push_back({{"role", "document"}, {"content", document}});
  return text_.chat_template().render(std::move(pair));
}

std::vector<int32_t> PoolingInputs::encode_pair(std::string_view query, std::string_view document) const {
  return text_.tokenizer().encode(write_pair(query, document),
                                  pair_form_ == PairForm::joined && options_.add_special_tokens);
}

void finish_embedding(std::vector<float>& row, int dimensions, bool normalize) {
  if (dimensions != 0) row.resize(dimensions);
  const double length = normalize ? length_of(row) : 1;
  for (float& value : row) value = static_cast<float>(value / length);
}

double cosine(std::span<const float> first, std::span<const float> second) {
  return dot(first, second) / (length_of(first) * length_of(second));
}

double score_of(std::span<const float> logits, bool sigmoid) {
  const double logit = logits.back() - (logits.size() == 2 ? logits.front() : 0);
  return sigmoid ? 1 / (1 + std::exp(-logit)) : logit;
}

}  // namespace nibble
