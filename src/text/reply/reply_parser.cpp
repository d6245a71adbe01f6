#include "text/reply/reply_parser.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <utility>

#include "base/strings.h"
#include "text/reply/addressed_parser.h"
#include "text/reply/calls/tool_schema.h"
#include "text/reply/kept_reasoning.h"
#include "text/reply/stepping_parser.h"

namespace nibble {
namespace {

// The text of a malformed call is searched again. This bounds that work.
constexpr int kMaxMalformedCalls = 16;

bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

// Reasoning and calls are spans between markers, and the rest is content.
class SpanParser final : public SteppingParser {
 public:
  explicit SpanParser(const ReplyRules& rules) : SteppingParser(rules), reasoning_(rules.markup.reasoning) {
    const bool may_call = rules.form == ReplyForm::free || rules.form == ReplyForm::verbatim;
    if (rules.tools && may_call && rules.markup.calls != nullptr) {
      finder_.emplace(*rules.markup.calls, *rules.tools);
    }
    if (rules.continues) {
      state_ = rules.start == ReplyStart::reasoning ? State::reasoning : State::first_content;
    } else if (rules.start == ReplyStart::reasoning) {
      pass_markup(0, State::reasoning, reasoning_->open);
    }
  }

  bool in_reasoning() const override { return state_ == State::reasoning || state_ == State::unopened; }

 private:
  // `unopened` is text that a closer would show to have been reasoning.
  enum class State : uint8_t { start, unopened, reasoning, first_content, content, call };

  bool step() override {
    if (after_markup_) return step_after_markup();
    switch (state_) {
      case State::start: return step_start();
      case State::unopened: return step_unopened();
      case State::reasoning: return step_reasoning();
      case State::first_content: return step_first_content();
      case State::content: return rules_.form == ReplyForm::free ? step_content() : step_shaped();
      case State::call: return step_call();
    }
    return false;
  }

  bool enter(State state) {
    state_ = state;
    return true;
  }

  // `optional` is markup that is dropped too if it comes next, such as the same marker again.
  bool pass_markup(size_t size, State next, std::string_view optional = "") {
    take(size);
    after_markup_ = true;
    optional_markup_ = optional;
    last_content_ = '\n';
    return enter(next);
  }

  bool close_reasoning(size_t size) {
    answer_close_ = reasoning_->answer_close;
    const std::string_view optional = answer_close_.empty() ? reasoning_->close : reasoning_->answer_open;
    return pass_markup(size, State::first_content, if_free(optional));
  }

  // A grammar knows only the usual markers.
  std::string_view if_free(std::string_view marker) const { return rules_.form == ReplyForm::free ? marker : ""; }

  bool step_after_markup() {
    take(pending_.size() - trim_left(pending_).size());
    if (!optional_markup_.empty() && pending_.starts_with(optional_markup_)) {
      return pass_markup(optional_markup_.size(), state_);
    }
    after_markup_ = !ended() && optional_markup_.starts_with(pending_);
    return !after_markup_;
  }

  bool step_start() {
    if (reasoning_ == nullptr) return enter(State::first_content);
    const std::string_view text = trim_left(pending_);
    const size_t skipped = pending_.size() - text.size();
    const std::string_view open = rules_.form == ReplyForm::free ? reasoning_->open_token() : reasoning_->open;
    if (text.starts_with(open)) {
      return pass_markup(skipped + open.size(), State::reasoning, reasoning_->open.substr(open.size()));
    }
    const std::string_view other = if_free(reasoning_->other_open);
    if (!other.empty() && text.starts_with(other)) return pass_markup(skipped + other.size(), State::reasoning);
    if (text.starts_with(reasoning_->close)) return close_reasoning(skipped + reasoning_->close.size());
    if (!ended() && (open.starts_with(text) || other.starts_with(text) || reasoning_->close.starts_with(text))) {
      return false;
    }
    if (rules_.start != ReplyStart::undecided || rules_.form != ReplyForm::free) return enter(State::first_content);
    if (reasoning_->label().empty()) {
      const bool is_json = text.starts_with('{') || text.starts_with('[');
      return enter(reasoning_->may_skip_open && !is_json ? State::unopened : State::first_content);
    }
    const std::string label_line = std::string(reasoning_->label()) + "\n";
    if (text.starts_with(label_line)) return enter(State::unopened);
    return (ended() || !label_line.starts_with(text)) && enter(State::first_content);
  }

  // While text is held, only what is new is searched.
  bool waits_for(const std::vector<std::string_view>& markers) {
    const MarkerMatch match = find_marker(std::string_view(pending_).substr(searched_), markers);
    const bool waits = match.at == kNowhere && !ended();
    searched_ = waits ? pending_.size() - match.partial : 0;
    return waits;
  }

  bool step_unopened() {
    std::vector<std::string_view> markers = finder_ ? finder_->openers() : std::vector<std::string_view>();
    markers.push_back(reasoning_->close);
    if (waits_for(markers)) return false;
    const MarkerMatch match = find_marker(pending_, markers);
    // A model that calls a tool or ends its reply has given an answer.
    const bool is_reasoning = match.at != kNowhere ? match.marker == reasoning_->close : cut_short();
    return is_reasoning ? pass_markup(0, State::reasoning, reasoning_->label()) : enter(State::first_content);
  }

  bool step_reasoning() {
    // An opener may be mere talk of a call, or a call by a model that forgot to close its reasoning. Only the rest of
    // the reply tells which, so it is held.
    std::vector<std::string_view> markers;
    const std::string_view other = if_free(reasoning_->other_close);
    if (searched_ > 0 && waits_for({reasoning_->close, other})) return false;
    if (find_marker(pending_, {reasoning_->close, other}).at == kNowhere) markers = call_openers();
    markers.insert(markers.end(), {reasoning_->close, other});
    const MarkerMatch match = find_marker(pending_, markers);
    out_.add_reasoning(take(trim_right(std::string_view(pending_).substr(0, certain_size(match))).size()));
    if (match.at == kNowhere) return false;
    const size_t end = pending_.find(match.marker) + match.marker.size();
    if (match.marker == reasoning_->close || match.marker == other) return close_reasoning(end);
    if (waits_for({reasoning_->close, other})) return false;
    Reply trial;
    if (CallStream(*finder_, CallProof::none).push(pending_.substr(end), end_, trial) == Reading::done) {
      return enter(State::content);
    }
    ++malformed_calls_;
    out_.add_reasoning(take(end));
    return true;
  }

  bool step_first_content() {
    if (!finder_) return enter(State::content);
    if (rules_.form == ReplyForm::verbatim) {
      const std::string_view text = trim_left(pending_);
      const MarkerMatch match = find_marker(text, finder_->openers());
      if (!ended() && match.partial == text.size()) return false;
      if (match.at == 0) rules_.form = ReplyForm::free;
      if (match.at == 0 || !rules_.markup.calls->may_be_bare) return enter(State::content);
    }
    Cursor in(pending_, end_);
    const bool bare = finder_->begins_bare(in);
    if (in.starved()) return false;
    if (bare) return begin_calls(0, CallProof::usual_start);
    if (!finder_->may_be_whole_answer(pending_)) return enter(State::content);
    return ended() && begin_calls(0, CallProof::whole_answer);
  }

  std::vector<std::string_view> call_openers() const {
    const bool looks = finder_ && rules_.form == ReplyForm::free && malformed_calls_ < kMaxMalformedCalls;
    return looks ? finder_->openers() : std::vector<std::string_view>();
  }

  void give_content(size_t size) {
    if (size > 0) last_content_ = pending_[size - 1];
    out_.add_content(take(size));
  }

  bool step_content() {
    std::vector<std::string_view> markers = call_openers();
    // After a malformed call, a head may be part of its arguments.
    if (finder_ && malformed_calls_ == 0) {
      for (const auto& [head, proof] : finder_->heads()) markers.emplace_back(head);
    }
    if (reasoning_ != nullptr && reasoning_->anywhere) markers.push_back(reasoning_->open_token());
    markers.push_back(answer_close_);
    MarkerMatch match = find_marker(pending_, markers);
    // A longer marker may yet turn out to begin earlier.
    if (!ended() && match.at >= pending_.size() - match.partial) match.at = kNowhere;
    const std::string_view certain = std::string_view(pending_).substr(0, certain_size(match));
    give_content(finder_ && (match.at != kNowhere || !ended()) ? trim_right(certain).size() : certain.size());
    if (match.at == kNowhere) return false;

    const size_t at = pending_.find(match.marker);
    if (reasoning_ != nullptr && match.marker == reasoning_->open_token()) {
      return pass_markup(at + match.marker.size(), State::reasoning, reasoning_->label());
    }
    return match.marker == answer_close_ ? end_answer(at + match.marker.size()) : pass_call_marker(at, match.marker);
  }

  // The answer's closer is markup only at the end of the reply.
  bool end_answer(size_t size) {
    if (trim_left(std::string_view(pending_).substr(size)).empty()) return ended() && pass_markup(size, State::content);
    give_content(size);
    return true;
  }

  bool pass_call_marker(size_t at, std::string_view marker) {
    const char before = at > 0 ? pending_[at - 1] : last_content_;
    if (is_word_character(before) && is_word_character(marker[0])) {
      give_content(at + marker.size());
      return true;
    }
    const auto head = finder_->heads().find(marker);
    if (head == finder_->heads().end()) return begin_calls(at + marker.size(), CallProof::none);
    return begin_calls(at, head->second == CallProof::own_line && before != '\n' ? CallProof::closer : head->second);
  }

  bool begin_calls(size_t at, CallProof proof) {
    before_calls_ = take(at);
    proof_ = proof;
    stream_.emplace(*finder_, proof);
    return enter(State::call);
  }

  bool step_call() {
    const Reading reading = read_calls();
    if (reading == Reading::unfinished) return false;
    if (reading == Reading::done) return pass_markup(0, State::content, finder_->syntax().close);
    if (!is_unmarked(proof_)) ++malformed_calls_;
    pending_.insert(0, before_calls_);
    give_content(before_calls_.size());
    return enter(State::content);
  }

  const ReasoningSyntax* reasoning_;
  State state_ = State::start;
  bool after_markup_ = false;
  std::string_view optional_markup_;
  std::string_view answer_close_;
  char last_content_ = '\n';
  CallProof proof_ = CallProof::none;
  std::string before_calls_;  // their opener, which stays content if they do
  size_t searched_ = 0;       // of the pending text, while it is held
  int malformed_calls_ = 0;
};

// A message's header has named the function, so they need no markers of their own.
constexpr CallSyntax kMessageCalls;

// <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary
// to=functions.f<|message|>{...}<|call|>
class HarmonyParser final : public SteppingParser {
 public:
  explicit HarmonyParser(const ReplyRules& rules)
      : SteppingParser(rules), state_(rules.start == ReplyStart::undecided ? State::header : State::content) {
    if (rules.tools) finder_.emplace(kMessageCalls, *rules.tools);
  }

  bool in_reasoning() const override { return state_ == State::reasoning; }

 private:
  // `after_call` is what a message to a function holds that is no call.
  enum class State : uint8_t { header, reasoning, content, call, after_call };

  bool step() override {
    if (state_ == State::header) return step_header();
    return state_ == State::content && rules_.form != ReplyForm::free ? step_shaped() : step_body();
  }

  static std::string word_after(std::string_view header, std::string_view marker) {
    Cursor reader(header);
    return std::string(reader.skip_to(marker) && reader.take(marker) ? reader.take_name() : "");
  }

  // How much of a message that lacks <|message|> is its header.
  static size_t header_size(std::string_view message) {
    using namespace harmony_markers;
    Cursor reader(message);
    if (reader.take(kStart)) reader.take_name();
    while (true) {
      if (reader.take("to=")) {
        reader.take_name();
        reader.take("json");
      } else if (reader.take(kConstrain)) {
        reader.take_name();
      } else if (!reader.take(kChannel)) {
        return message.size() - trim_left(reader.rest()).size();
      } else if (!reader.take("final") && !reader.take("analysis")) {
        reader.take_name();
        reader.take("json");
      }
    }
  }

  bool step_header() {
    using namespace harmony_markers;
    const MarkerMatch match = find_marker(pending_, {kMessage, kEnd, kCall, kReturn});
    if (match.marker == kMessage) return read_header(take(match.at + kMessage.size()));
    if (match.at == kNowhere && (!ended() || pending_.empty())) return false;
    const std::string_view message = std::string_view(pending_).substr(0, match.at);
    const bool has_header = contains(message, kChannel) || contains(message, kStart);
    if (has_header && match.at == kNowhere && cut_short()) return false;
    return read_header(take(has_header ? header_size(message) : 0));
  }

  bool read_header(std::string_view header) {
    constexpr std::string_view kNamespace = "functions.";
    std::string recipient = word_after(header, "to=");
    if (recipient.empty() && contains(header, kNamespace)) {
      recipient.append(kNamespace) += word_after(header, kNamespace);
    }
    const bool is_function = recipient.starts_with(kNamespace);
    if (is_function) recipient.erase(0, kNamespace.size());
    if (rules_.tools) recipient = std::string(offered_name(*rules_.tools, recipient));
    if (rules_.tools && !recipient.empty() && (is_function || has_tool(*rules_.tools, recipient))) {
      stream_.emplace(*finder_, CallProof::none, recipient);
      state_ = State::call;
    } else {
      state_ = word_after(header, harmony_markers::kChannel) == "analysis" ? State::reasoning : State::content;
    }
    joiner_.begin_message();
    return true;
  }

  bool step_body() {
    using namespace harmony_markers;
    std::vector<std::string_view> markers = {kEnd, kCall, kReturn};
    // The next header also ends reasoning. Elsewhere it may be what the message is about.
    if (state_ == State::reasoning) {
      markers.insert(markers.end(), {"<|start|>assistant", "<|channel|>final", "<|channel|>commentary"});
    }
    const MarkerMatch match = find_marker(pending_, markers);
    if (state_ == State::call) {
      const Reading reading = read_calls(match);
      if (reading != Reading::unfinished) state_ = State::after_call;
      return reading != Reading::unfinished;
    }
    const auto kind = state_ == State::reasoning ? ReplyEvent::Kind::reasoning : ReplyEvent::Kind::content;
    joiner_.add(kind, take(certain_size(match)), out_);
    if (match.at == kNowhere) return false;
    if (match.marker.ends_with('>')) take(match.marker.size());
    state_ = State::header;
    return true;
  }

  State state_;
  MessageJoiner joiner_;
};

}  // namespace

std::unique_ptr<ReplyParser> make_reply_parser(const ReplyRules& rules) {
  if (rules.markup.harmony) return std::make_unique<HarmonyParser>(rules);
  if (rules.markup.addressed) return make_addressed_parser(rules);
  auto parser = std::make_unique<SpanParser>(rules);
  // Content that a grammar shapes can hold nothing else.
  const bool keeps =
      rules.markup.reasoning != nullptr && rules.markup.reasoning->stays_in_content && rules.form == ReplyForm::free;
  return keeps ? keep_reasoning_in_content(std::move(parser), rules) : std::move(parser);
}

}  // namespace nibble
