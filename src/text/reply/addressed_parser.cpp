#include "text/reply/addressed_parser.h"

#include <algorithm>

#include "base/strings.h"
#include "text/reply/calls/tool_schema.h"
#include "text/reply/stepping_parser.h"

namespace nibble {
namespace {

using harmony_markers::kMessage;
using harmony_markers::kStart;
using muse_markers::kEndOfTurn;

// Each one's header is looked for after every token of reasoning.
constexpr size_t kMaxRecipients = 512;

class AddressedParser final : public SteppingParser {
 public:
  explicit AddressedParser(const ReplyRules& rules)
      : SteppingParser(rules), state_(rules.start == ReplyStart::undecided ? State::header : State::content) {
    if (rules.tools) finder_.emplace(*rules.markup.calls, *rules.tools);
    // A grammar knows only the usual way out of reasoning.
    if (rules.form != ReplyForm::free || (rules.tools && has_strict_tool(*rules.tools))) return;
    std::vector<std::string_view> recipients = rules.tools ? tool_names(*rules.tools) : std::vector<std::string_view>();
    recipients.resize(std::min(recipients.size(), kMaxRecipients));
    recipients.emplace_back("user");
    for (const std::string_view name : recipients) headers_.push_back(std::string("to=").append(name).append(kMessage));
    headers_.emplace_back(MessageSyntax::kNext);
  }

  bool in_reasoning() const override { return state_ == State::reasoning; }

 private:
  // `after_call` is what a message to a tool holds that is no call.
  enum class State : uint8_t { header, reasoning, content, call, after_call };

  bool step() override {
    if (state_ == State::header) return step_header();
    if (state_ == State::call) return step_call();
    return state_ == State::content && rules_.form != ReplyForm::free ? step_shaped() : step_text();
  }

  bool begin(State state, size_t header_size) {
    take(header_size);
    joiner_.begin_message();
    state_ = state;
    return true;
  }

  bool step_header() {
    const MarkerMatch match = find_marker(pending_, {kMessage, muse_markers::kEnd, kEndOfTurn});
    if (match.at == kNowhere && (!ended() || pending_.empty())) return false;
    Cursor reader(std::string_view(pending_).substr(0, match.at));
    const size_t size = reader.rest().size();
    const bool started = reader.take(kStart);
    reader.take("assistant");
    const std::string_view recipient = reader.take("to=") ? reader.take_name() : "";
    const bool is_header = started || !recipient.empty();
    if (match.marker == kMessage && (is_header || reader.at_end())) {
      return begin(state_for(recipient), size + kMessage.size());
    }
    if (!is_header) return begin(State::content, 0);
    // The header breaks off, or lacks its <|message|>.
    return (match.at != kNowhere || !cut_short()) &&
           begin(state_for(recipient), size - trim_left(reader.rest()).size());
  }

  State state_for(std::string_view recipient) const {
    if (recipient == "self") return State::reasoning;
    return finder_ && !recipient.empty() && recipient != "user" ? State::call : State::content;
  }

  bool step_text() {
    std::vector<std::string_view> markers = {muse_markers::kEnd, kEndOfTurn};
    // The next header also ends reasoning. Elsewhere it may be what the message is about.
    if (state_ == State::reasoning) markers.insert(markers.end(), headers_.begin(), headers_.end());
    const MarkerMatch match = find_marker(pending_, markers);
    const auto kind = state_ == State::reasoning ? ReplyEvent::Kind::reasoning : ReplyEvent::Kind::content;
    joiner_.add(kind, take(certain_size(match)), out_);
    return end_message(match);
  }

  bool step_call() {
    if (!stream_) {
      take(pending_.size() - trim_left(pending_).size());
      if (pending_.empty()) return false;
      stream_.emplace(*finder_, CallProof::none);
    }
    const Reading reading = read_calls(find_marker(pending_, {muse_markers::kEnd, kEndOfTurn}));
    if (reading == Reading::failed) state_ = State::after_call;
    return reading != Reading::unfinished;
  }

  bool end_message(const MarkerMatch& match) {
    if (match.at == kNowhere) return false;
    if (match.marker == muse_markers::kEnd || match.marker == kEndOfTurn) take(match.marker.size());
    state_ = State::header;
    return true;
  }

  State state_;
  std::vector<std::string> headers_;
  MessageJoiner joiner_;
};

}  // namespace

std::unique_ptr<ReplyParser> make_addressed_parser(const ReplyRules& rules) {
  return std::make_unique<AddressedParser>(rules);
}

}  // namespace nibble
