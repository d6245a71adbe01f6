#include "server/choice.h"

#include <algorithm>
#include <utility>

namespace nibble {

Choice::Choice(const Job& job, size_t index, const Tokenizer* tokenizer)
    : job_(job), stops_(job.stop_strings, job.include_stop), parser_(make_reply_parser(job.reply_rules)) {
  if (tokenizer != nullptr) detokenizer_.emplace(*tokenizer, job.skip_special_tokens, job.marker_tokens);
  usage_.prompt_tokens = std::ssize(job.prompt_of(index).tokens);
}

void Choice::add(Progress progress) {
  if (!progress.prompt.empty()) output_.prompt_scores = std::move(progress.prompt);
  usage_.cached_tokens += progress.cached_tokens;
  if (progress.token) add_token(std::move(*progress.token), progress.finish == Finish::stop_token);
  if (progress.finish || stops_.hit()) finish(progress.finish == Finish::length);
}

Output Choice::take_output() { return std::exchange(output_, {}); }

void Choice::add_token(ScoredToken scored, bool stops) {
  ++usage_.completion_tokens;
  if (parser_->in_reasoning()) ++usage_.reasoning_tokens;
  const bool is_end = std::ranges::find(job_.end_tokens, scored.token) != job_.end_tokens.end();
  if (stops && !is_end) output_.stop_reason = scored.token;
  if (detokenizer_ && (!stops || job_.include_stop)) add_text(detokenizer_->push(scored.token));
  if (job_.logprobs || job_.token_ids) output_.tokens.push_back(std::move(scored));
}

void Choice::add_text(const std::string& text) {
  add_reply(parser_->push(stops_.push(text, usage_.completion_tokens > job_.min_tokens)));
}

void Choice::add_reply(Reply reply) {
  if (!job_.include_reasoning) reply.reasoning.clear();
  if (!job_.parallel_calls) reply.calls.resize(has_calls_ ? 0 : std::min<size_t>(reply.calls.size(), 1));
  has_calls_ = has_calls_ || !reply.calls.empty();
  output_.reply += reply;
}

void Choice::finish(bool cut_short) {
  if (detokenizer_) add_text(detokenizer_->finish());
  if (stops_.hit()) {
    output_.stop_reason = *stops_.hit();
    cut_short = false;
  }
  add_reply(parser_->push(stops_.finish()));
  add_reply(parser_->finish(cut_short));
  const bool chose_calls = has_calls_ && job_.reply_rules.form != ReplyForm::arguments;
  finish_reason_ = chose_calls ? "tool_calls" : "stop";
  if (cut_short) finish_reason_ = "length";
  output_.finish_reason = finish_reason_;
}

}  // namespace nibble
