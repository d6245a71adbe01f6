#include "text/reply/output_processor.h"

#include <algorithm>

namespace nibble {

OutputProcessor::OutputProcessor(const OutputRules& rules, int64_t prompt_tokens)
    : rules_(rules),
      stops_(rules.options.stop_strings, rules.options.include_stop),
      parser_(make_reply_parser(rules.reply)),
      usage_{.prompt_tokens = prompt_tokens} {
  if (rules.tokenizer != nullptr) {
    detokenizer_.emplace(*rules.tokenizer, rules.options.skip_special_tokens, rules.marker_tokens);
  }
}

void OutputProcessor::add(Progress progress) {
  if (!progress.prompt.empty()) output_.prompt_scores = std::move(progress.prompt);
  usage_.cached_tokens += progress.cached_tokens;
  ReplyEnd end{progress.finish == Finish::length ? FinishReason::length : FinishReason::stop};
  if (progress.token) {
    const bool stops = progress.finish == Finish::stop_token;
    if (stops && std::ranges::count(rules_.end_tokens, progress.token->token) == 0) end.stop = progress.token->token;
    add_token(std::move(*progress.token), stops);
  }
  if (progress.finish || stops_.hit() || broke_off_) finish(std::move(end));
}

void OutputProcessor::add_token(ScoredToken scored, bool stops) {
  ++usage_.completion_tokens;
  if (parser_->in_reasoning()) ++usage_.reasoning_tokens;
  if (detokenizer_ && (!stops || rules_.options.include_stop)) add_text(detokenizer_->push(scored.token));
  if (rules_.options.keep_tokens) output_.tokens.push_back(std::move(scored));
}

void OutputProcessor::add_text(const std::string& text) {
  add_events(parser_->push(stops_.push(text, usage_.completion_tokens > rules_.min_tokens)));
}

void OutputProcessor::add_events(const Reply& reply) {
  using Kind = ReplyEvent::Kind;
  for (const auto& [kind, text] : reply.events) {
    if (kind == Kind::call) ++calls_;
    if (kind == Kind::reasoning) has_reasoning_ = true;
    if (kind == Kind::reasoning && !rules_.options.include_reasoning) continue;
    if ((kind == Kind::call || kind == Kind::arguments) && hides_calls()) continue;
    output_.reply.add(kind, text);
  }
  if (reply.end) broke_off_ = true;
}

void OutputProcessor::finish(ReplyEnd end) {
  if (detokenizer_) add_text(detokenizer_->finish());
  if (stops_.hit()) end = {FinishReason::stop, *stops_.hit()};
  add_events(parser_->push(stops_.finish()));
  add_events(parser_->finish(end.reason == FinishReason::length));
  if (!has_reasoning_) usage_.reasoning_tokens = 0;  // what lacked an opener turned out to be the answer
  if (broke_off_ && !hides_calls()) end = {FinishReason::length};
  if (end.reason == FinishReason::stop && calls_ > 0) end.reason = FinishReason::tool_calls;
  finish_reason_ = end.reason;
  output_.reply.end = std::move(end);
}

}  // namespace nibble
