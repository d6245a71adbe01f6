#include "text/reply/calls/shaped_calls.h"

#include <algorithm>

#include "base/strings.h"
#include "text/reply/calls/call_reader.h"

namespace nibble {

Reading ShapedCalls::push(std::string_view text, TextEnd end, Reply& out) {
  pending_ += text;
  while (in_arguments_ ? take_arguments(out) : take_head(end, out)) in_arguments_ = !in_arguments_;
  if (end == TextEnd::more_may_come) return Reading::unfinished;
  if (scanner_.depth() > 0) return Reading::failed;
  // A call that is cut before its arguments stays text.
  out.add_content(pending_.substr(has_called_ ? std::min(pending_.find('{'), pending_.size()) : 0));
  return Reading::done;
}

bool ShapedCalls::take_head(TextEnd end, Reply& out) {
  Cursor in(pending_, end);
  std::string name = function_;
  if (name.empty() && in.take(has_called_ ? "," : "[") && in.take("{")) {
    name = take_json_head(in).value_or(JsonCallHead()).name;
  }
  if (name.empty() || in.at_end() || in.starved()) return false;
  out.add(ReplyEvent::Kind::call, name);
  pending_.erase(0, in.position());
  has_called_ = true;
  return true;
}

// True at the brace that closes the call around them.
bool ShapedCalls::take_arguments(Reply& out) {
  std::string json;
  size_t used = 0;
  bool closed = false;
  while (!closed && used < pending_.size()) {
    const char next = pending_[used++];
    const bool is_outermost = scanner_.depth() == 0;
    const bool is_around = scanner_.is_outside_string(next) && is_outermost;
    closed = is_around && next == '}';
    if (!closed && !(is_around && contains(kWhitespace, {&next, 1}))) json += next;
  }
  pending_.erase(0, used);
  out.add(ReplyEvent::Kind::arguments, json);
  return closed;
}

}  // namespace nibble
