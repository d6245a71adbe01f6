#include "text/reply/reply.h"

namespace nibble {

using Kind = ReplyEvent::Kind;

void Reply::add(Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (events.empty() || events.back().kind != kind || kind == Kind::call) events.push_back({kind});
  events.back().text += text;
}

Reply& Reply::operator+=(const Reply& more) {
  for (const ReplyEvent& event : more.events) add(event.kind, event.text);
  if (more.end) end = more.end;
  return *this;
}

std::string Reply::joined(Kind kind) const {
  std::string text;
  for (const ReplyEvent& event : events) {
    if (event.kind == kind) text += event.text;
  }
  return text;
}

std::vector<ToolCall> Reply::calls() const {
  std::vector<ToolCall> calls;
  for (const ReplyEvent& event : events) {
    if (event.kind == Kind::call) calls.push_back({event.text});
    if (event.kind == Kind::arguments && !calls.empty()) calls.back().arguments += event.text;
  }
  return calls;
}

}  // namespace nibble
