#include "text/reply/calls/call_stream.h"

#include <algorithm>
#include <utility>

#include "text/reply/calls/tool_schema.h"

namespace nibble {
namespace {

using Kind = ReplyEvent::Kind;

// A step that starves after looking far ahead waits until that text has grown by this part, so the work stays linear.
constexpr size_t kGrowthDivisor = 32;

// Of a call in Python's form, since a tool's name alone may begin any text.
bool at_python_call(Cursor& in) {
  const size_t start = in.position();
  const bool is_call = !in.take_name().empty() && in.starts_with("(");
  in.move_to(start);
  return is_call;
}

}  // namespace

CallStream::CallStream(const CallFinder& finder, CallProof proof, std::string recipient)
    : finder_(finder), proof_(proof), recipient_(std::move(recipient)) {}

Reading CallStream::push(std::string_view text, TextEnd end, Reply& out) {
  text_ += text;
  if (end == TextEnd::more_may_come && text_.size() < wanted_size_) return Reading::unfinished;
  Cursor in(text_, end, position_);
  while (state_ != State::done && state_ != State::failed) {
    const State next = step(in);
    if (in.starved()) {
      wanted_size_ = text_.size() + (text_.size() - position_) / kGrowthDivisor;
      return Reading::unfinished;
    }
    state_ = next;
    position_ = in.position();
    if (state_ == State::done || (state_ != State::failed && may_flow())) send(out);
  }
  if (state_ == State::failed) return Reading::failed;
  out.add(Kind::arguments, "}");
  return Reading::done;
}

CallStream::State CallStream::step(Cursor& in) {
  switch (state_) {
    case State::start: return recipient_.empty() ? read_start(in) : begin_call();
    case State::call: return read_call(in);
    case State::joint: return recipient_.empty() ? read_joint(in) : State::done;
    case State::end: return read_end(in);
    default: return state_;
  }
}

CallStream::State CallStream::read_start(Cursor& in) {
  wrapper_close_ = finder_.take_start(in, proof_);
  fenced_ = take_fence(in);
  listed_ = in.take("[");
  return begin_call();
}

CallStream::State CallStream::begin_call() {
  reader_.emplace(finder_.syntax(), finder_.tools(), recipient_);
  return State::call;
}

CallStream::State CallStream::read_call(Cursor& in) {
  std::string members;
  const Reading reading = reader_->step(in, members);
  if (reading == Reading::failed) return give_up_call(in);
  if (reading == Reading::unfinished && members.empty()) return State::call;
  if (calls_.size() == whole_) {
    if (are_offered() && has_tool(finder_.tools(), reader_->name())) ++offered_;
    calls_.push_back({reader_->name()});
  }
  calls_.back().arguments += members;
  argument_bytes_ += members.size();
  if (reading == Reading::unfinished) return State::call;
  ++whole_;
  end_of_whole_ = in.position();
  return State::joint;
}

// Outside a list, what follows a call need not be another.
CallStream::State CallStream::give_up_call(Cursor& in) {
  if (listed_ || whole_ == 0 || sent_ > whole_) return State::failed;
  calls_.resize(whole_);
  in.move_to(end_of_whole_);
  return State::end;
}

CallStream::State CallStream::read_joint(Cursor& in) {
  if (listed_) {
    if (take_close(in, "]", are_offered())) return State::end;
    if (!in.take(",")) return State::failed;
    return in.take("]") ? State::end : begin_call();
  }
  if (in.take(",") || in.take(";")) return in.at_end() ? State::end : begin_call();
  const bool may_be_call = in.next_is("{") || in.next_is("<") || in.next_is("call:") ||
                           (finder_.syntax().line_for_each && at_python_call(in));
  return may_be_call ? begin_call() : State::end;
}

CallStream::State CallStream::read_end(Cursor& in) const {
  if (fenced_) in.take(kFence);
  return finder_.take_end(in, proof_, are_offered(), wrapper_close_) ? State::done : State::failed;
}

bool CallStream::may_flow() const {
  const bool is_usual = proof_ == CallProof::none || proof_ == CallProof::usual_start;
  return has_sent() || (is_usual && state_ != State::end && are_offered() && argument_bytes_ >= kCommitBytes);
}

void CallStream::send(Reply& out) {
  for (size_t i = std::max<size_t>(sent_, 1) - 1; i < calls_.size(); ++i) {
    if (i >= sent_) {
      if (i > 0) out.add(Kind::arguments, "}");
      out.add(Kind::call, calls_[i].name);
      out.add(Kind::arguments, "{");
    }
    out.add(Kind::arguments, std::exchange(calls_[i].arguments, {}));
  }
  sent_ = calls_.size();
}

}  // namespace nibble
