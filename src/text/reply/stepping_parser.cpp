#include "text/reply/stepping_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/reply/calls/call_reader.h"
#include "text/reply/calls/literal_reader.h"

namespace nibble {

MarkerMatch find_marker(std::string_view text, const std::vector<std::string_view>& markers) {
  MarkerMatch first;
  for (const std::string_view marker : markers) {
    if (marker.empty()) continue;
    first.partial = std::max(first.partial, partial_marker_length(text, marker));
    const std::string_view earlier = first.at == kNowhere ? text : text.substr(0, first.at + marker.size());
    if (const size_t at = earlier.find(marker); at < first.at) {
      first.at = at;
      first.marker = marker;
    }
  }
  return first;
}

Reply SteppingParser::push(std::string_view text) {
  pending_ += text;
  while (step()) {
  }
  return std::exchange(out_, {});
}

Reply SteppingParser::finish(bool cut_short) {
  ended_ = true;
  cut_short_ = cut_short;
  return push("");
}

std::string SteppingParser::take(size_t size) {
  std::string front = pending_.substr(0, size);
  pending_.erase(0, size);
  return front;
}

size_t SteppingParser::certain_size(const MarkerMatch& match) const {
  return match.at != kNowhere ? match.at : pending_.size() - (ended_ ? 0 : match.partial);
}

bool SteppingParser::step_shaped() {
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

// Each call leaves as it closes, so that a list which is cut short loses only its last.
bool SteppingParser::step_call_list() {
  while (scanned_ < pending_.size()) {
    const char next = pending_[scanned_++];
    if (!scanner_.is_outside_string(next) || next != '}' || scanner_.depth() > 1) continue;
    std::string_view object = std::string_view(pending_).substr(0, scanned_);
    object.remove_prefix(std::min(object.find('{'), object.size()));
    const std::vector<ToolCall> calls = read_calls(object, kHermesCalls, Json(), false);
    if (calls.empty()) continue;
    out_.add_calls(calls);
    take(std::exchange(scanned_, 0));
    listed_ = true;
  }
  if (ended_) out_.add_content(pending_.substr(listed_ ? std::min(pending_.find('{'), pending_.size()) : 0));
  return false;
}

void MessageJoiner::add(ReplyEvent::Kind kind, std::string_view text, Reply& out) {
  if (text.empty()) return;
  bool& has_text = kind == ReplyEvent::Kind::reasoning ? has_reasoning_ : has_content_;
  if (std::exchange(first_of_message_, false) && has_text) out.add(kind, "\n");
  out.add(kind, text);
  has_text = true;
}

}  // namespace nibble
