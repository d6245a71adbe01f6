#include "text/reply/reply_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/strings.h"
#include "text/reply/literal_reader.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
// A malformed call is read again at each later closer, and the text after it is searched again. These bound that work.
constexpr int kMaxClosersInCall = 64;
constexpr int kMaxMalformedCalls = 16;

struct MarkerMatch {
  size_t at = kNowhere;
  std::string_view marker;
  size_t partial = 0;  // how many bytes at the end could begin a marker
};

MarkerMatch find_marker(std::string_view text, const std::vector<std::string_view>& markers) {
  MarkerMatch first;
  for (const std::string_view marker : markers) {
    if (marker.empty()) continue;
    first.partial = std::max(first.partial, partial_marker_length(text, marker));
    if (const size_t at = text.find(marker); at < first.at) {
      first.at = at;
      first.marker = marker;
    }
  }
  return first;
}

// Holds the text that is not yet certain, and steps through it until no step can be taken.
class SteppingParser : public ReplyParser {
 public:
  explicit SteppingParser(ReplyRules rules) : rules_(std::move(rules)) {}

  Reply push(std::string_view text) final {
    pending_ += text;
    while (step()) {
    }
    return std::exchange(out_, {});
  }

  Reply finish(bool cut_short) final {
    ended_ = true;
    cut_short_ = cut_short;
    return push("");
  }

 protected:
  virtual bool step() = 0;

  std::string take(size_t size) {
    std::string front = pending_.substr(0, size);
    pending_.erase(0, size);
    return front;
  }

  // How much of the pending text is sure not to belong to a marker.
  size_t certain_size(const MarkerMatch& match) const {
    return match.at != kNowhere ? match.at : pending_.size() - (ended_ ? 0 : match.partial);
  }

  // Content in any form but ReplyForm::free runs to the end of the reply.
  bool step_shaped() {
    if (rules_.form == ReplyForm::verbatim) {
      out_.add_content(take(kNowhere));
    } else if (rules_.form == ReplyForm::call_list) {
      return step_call_list();
    } else if (ended_ && read_literal(pending_)) {
      out_.add_calls({{rules_.function, std::string(trim(pending_))}});
    } else if (ended_) {
      out_.add_content(pending_);
    }
    return false;
  }

  ReplyRules rules_;
  std::string pending_;
  Reply out_;
  bool ended_ = false;
  bool cut_short_ = false;

 private:
  // Each call leaves as it closes, so that a list which is cut short loses only its last.
  bool step_call_list() {
    while (scanned_ < pending_.size()) {
      const char next = pending_[scanned_++];
      if (!scanner_.is_outside_string(next) || next != '}' || scanner_.depth() > 1) continue;
      std::string_view object = std::string_view(pending_).substr(0, scanned_);
      object.remove_prefix(std::min(object.find('{'), object.size()));
      const std::vector<ToolCall> calls = kHermesCalls.read(object, Json());
      if (calls.empty()) continue;
      out_.add_calls(calls);
      take(std::exchange(scanned_, 0));
      listed_ = true;
    }
    if (ended_) out_.add_content(pending_.substr(listed_ ? std::min(pending_.find('{'), pending_.size()) : 0));
    return false;
  }

  JsonScanner scanner_;
  size_t scanned_ = 0;
  bool listed_ = false;
};

// Reasoning and calls are spans between markers, and the rest is content.
class SpanParser final : public SteppingParser {
 public:
  explicit SpanParser(const ReplyRules& rules)
      : SteppingParser(rules),
        reasoning_(rules.markup.reasoning),
        calls_(rules.tools && rules.form == ReplyForm::free ? rules.markup.calls : nullptr),
        state_(rules.start == ReplyStart::reasoning ? State::reasoning : State::start),
        after_markup_(rules.start == ReplyStart::reasoning) {}

  bool in_reasoning() const override { return state_ == State::reasoning; }

 private:
  enum class State : uint8_t { start, reasoning, first_content, content, call };

  bool step() override {
    if (after_markup_) {
      take(pending_.size() - trim_left(pending_).size());
      after_markup_ = pending_.empty();
    }
    switch (state_) {
      case State::start: return step_start();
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

  bool pass_markup(size_t size, State next) {
    take(size);
    after_markup_ = true;
    return enter(next);
  }

  bool step_start() {
    if (reasoning_ == nullptr) return enter(State::first_content);
    const std::string_view text = trim_left(pending_);
    const size_t skipped = pending_.size() - text.size();
    if (text.starts_with(reasoning_->open)) return pass_markup(skipped + reasoning_->open.size(), State::reasoning);
    if (text.starts_with(reasoning_->close)) {
      return pass_markup(skipped + reasoning_->close.size(), State::first_content);
    }
    const bool undecided = reasoning_->open.starts_with(text) || reasoning_->close.starts_with(text);
    return (ended_ || !undecided) && enter(State::first_content);
  }

  bool step_reasoning() {
    // An opener may be mere talk of a call, or a call by a model that forgot to close its reasoning. Only the rest of
    // the reply tells which, so it is held.
    std::vector<std::string_view> markers = {reasoning_->close};
    if (calls_ != nullptr && !contains(pending_, reasoning_->close)) {
      markers.insert(markers.end(), calls_->opens.begin(), calls_->opens.end());
    }
    const MarkerMatch match = find_marker(pending_, markers);
    out_.add_reasoning(take(trim_right(std::string_view(pending_).substr(0, certain_size(match))).size()));
    if (match.at == kNowhere) return false;
    const size_t end = pending_.find(match.marker) + match.marker.size();
    if (match.marker == reasoning_->close) return pass_markup(end, State::first_content);
    if (!ended_) return false;
    if (std::string_view rest = std::string_view(pending_).substr(end); !read_calls(rest).empty()) {
      return enter(State::content);
    }
    out_.add_reasoning(trim_right(take(kNowhere)));
    return false;
  }

  bool step_first_content() {
    if (calls_ == nullptr || !calls_->may_be_bare) return enter(State::content);
    std::string_view text = trim_left(pending_);
    if (!text.empty() && text[0] != '{' && text[0] != '[') return enter(State::content);
    if (!ended_) return false;
    // With no marker, only the names tell calls from an answer in JSON.
    const std::vector<ToolCall> calls = calls_->read(text, *rules_.tools);
    const auto offered = [&](const ToolCall& call) { return has_tool(*rules_.tools, call.name); };
    if (calls.empty() || !std::ranges::all_of(calls, offered)) return enter(State::content);
    LiteralReader(text).take(calls_->close);
    out_.add_calls(calls);
    return pass_markup(pending_.size() - text.size(), State::content);
  }

  bool step_content() {
    std::vector<std::string_view> markers;
    if (calls_ != nullptr && malformed_calls_ < kMaxMalformedCalls) {
      markers.assign(calls_->opens.begin(), calls_->opens.end());
    }
    if (reasoning_ != nullptr && reasoning_->anywhere) markers.push_back(reasoning_->open);
    const MarkerMatch match = find_marker(pending_, markers);
    const std::string_view certain = std::string_view(pending_).substr(0, certain_size(match));
    const bool markup_may_follow = match.at != kNowhere || (!ended_ && calls_ != nullptr);
    out_.add_content(take(markup_may_follow && calls_ != nullptr ? trim_right(certain).size() : certain.size()));
    if (match.at == kNowhere) return false;

    const size_t end = pending_.find(match.marker) + match.marker.size();
    if (reasoning_ != nullptr && match.marker == reasoning_->open) return pass_markup(end, State::reasoning);
    call_start_ = searched_ = end;
    closers_tried_ = 0;
    return enter(State::call);
  }

  // Calls must run up to their closer, though a model that ends its reply may leave that out.
  std::vector<ToolCall> read_calls(std::string_view& text) const {
    std::vector<ToolCall> calls = calls_->read(text, *rules_.tools);
    if (!calls_->close.empty() && !LiteralReader(text).take(calls_->close) &&
        (cut_short_ || !trim_left(text).empty())) {
      calls.clear();
    }
    return calls;
  }

  bool take_calls_before(size_t end) {
    std::string_view text = std::string_view(pending_).substr(call_start_, end - call_start_);
    const std::vector<ToolCall> calls = read_calls(text);
    out_.add_calls(calls);
    return !calls.empty() && pass_markup(end - text.size(), State::content);
  }

  bool step_call() {
    // A closer may also stand inside a value, so each is tried in turn.
    const std::string_view close = calls_->close;
    while (!close.empty() && closers_tried_ < kMaxClosersInCall) {
      const size_t at = pending_.find(close, searched_);
      if (at == kNowhere) {
        searched_ = std::max(searched_, pending_.size() - partial_marker_length(pending_, close));
        break;
      }
      searched_ = at + close.size();
      ++closers_tried_;
      if (take_calls_before(searched_)) return true;
    }
    if (!ended_) return false;
    if (take_calls_before(pending_.size())) return true;
    ++malformed_calls_;
    out_.add_content(take(call_start_));
    return enter(State::content);
  }

  const ReasoningSyntax* reasoning_;
  const CallSyntax* calls_;
  State state_;
  bool after_markup_;
  size_t call_start_ = 0;
  size_t searched_ = 0;
  int closers_tried_ = 0;
  int malformed_calls_ = 0;
};

// <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary
// to=functions.f<|message|>{...}<|call|>
class HarmonyParser final : public SteppingParser {
 public:
  explicit HarmonyParser(const ReplyRules& rules)
      : SteppingParser(rules), state_(rules.start == ReplyStart::undecided ? State::header : State::content) {}

  bool in_reasoning() const override { return state_ == State::reasoning; }

 private:
  enum class State : uint8_t { header, reasoning, content, call };

  bool step() override {
    if (state_ == State::header) return step_header();
    return state_ == State::content && rules_.form != ReplyForm::free ? step_shaped() : step_body();
  }

  static std::string word_after(std::string_view header, std::string_view marker) {
    LiteralReader reader(header);
    return std::string(reader.take_until(marker) ? reader.take_name() : "");
  }

  bool step_header() {
    using namespace harmony_markers;
    const size_t end = pending_.find(kMessage);
    if (end == kNowhere) {
      if (ended_ && !contains(pending_, kChannel) && !contains(pending_, kStart)) out_.add_content(take(kNowhere));
      return false;
    }
    const std::string header = take(end + kMessage.size());
    constexpr std::string_view kNamespace = "functions.";
    recipient_ = word_after(header, "to=");
    const bool is_function = recipient_.starts_with(kNamespace);
    if (is_function) recipient_.erase(0, kNamespace.size());
    if (rules_.tools && !recipient_.empty() && (is_function || has_tool(*rules_.tools, recipient_))) {
      state_ = State::call;
    } else {
      state_ = word_after(header, kChannel) == "analysis" ? State::reasoning : State::content;
    }
    first_of_message_ = true;
    return true;
  }

  bool step_body() {
    using namespace harmony_markers;
    const MarkerMatch match = find_marker(pending_, {kEnd, kCall, kReturn});
    if (state_ == State::call && match.at == kNowhere && !ended_) return false;
    const std::string body = take(certain_size(match));
    const std::optional<Json> arguments =
        state_ == State::call ? read_literal(trim(body).empty() && !cut_short_ ? "{}" : body) : std::nullopt;
    if (arguments && arguments->is_object()) {
      out_.add_calls({{recipient_, python_dumps(*arguments)}});
    } else if (state_ == State::reasoning) {
      add_text(ReplyEvent::Kind::reasoning, body, has_reasoning_);
    } else {
      add_text(ReplyEvent::Kind::content, body, has_content_);
    }
    if (match.at == kNowhere) return false;
    take(match.marker.size());
    state_ = State::header;
    return true;
  }

  // Messages of one kind are joined by a line break.
  void add_text(ReplyEvent::Kind kind, std::string_view text, bool& has_text) {
    if (text.empty()) return;
    if (std::exchange(first_of_message_, false) && has_text) out_.add(kind, "\n");
    out_.add(kind, text);
    has_text = true;
  }

  State state_;
  std::string recipient_;
  bool first_of_message_ = true;
  bool has_reasoning_ = false;
  bool has_content_ = false;
};

}  // namespace

std::unique_ptr<ReplyParser> make_reply_parser(const ReplyRules& rules) {
  if (rules.markup.harmony) return std::make_unique<HarmonyParser>(rules);
  return std::make_unique<SpanParser>(rules);
}

}  // namespace nibble
