#include "text/reply/stepping_parser.h"

#include <algorithm>

#include "base/strings.h"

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
  while (!broken_off_ && step()) {
  }
  return std::exchange(out_, {});
}

Reply SteppingParser::finish(bool cut_short) {
  end_ = cut_short ? TextEnd::cut_short : TextEnd::by_the_model;
  return push("");
}

std::string SteppingParser::take(size_t size) {
  std::string front = pending_.substr(0, size);
  pending_.erase(0, size);
  return front;
}

size_t SteppingParser::certain_size(const MarkerMatch& match) const {
  return match.at != kNowhere ? match.at : pending_.size() - (ended() ? 0 : match.partial);
}

bool SteppingParser::step_shaped() {
  if (rules_.form == ReplyForm::verbatim) {
    out_.add_content(take(kNowhere));
  } else if (shaped_.push(take(kNowhere), end_, out_) == Reading::failed) {
    break_off();
  }
  return false;
}

Reading SteppingParser::read_calls(const MarkerMatch& message_end) {
  const TextEnd end = message_end.at != kNowhere ? TextEnd::by_the_model : end_;
  const Reading reading = stream_->push(take(certain_size(message_end)), end, out_);
  if (reading == Reading::unfinished) return reading;
  if (reading == Reading::failed && stream_->has_sent()) {
    break_off();
    return Reading::unfinished;
  }
  pending_.insert(0, stream_->rest());
  stream_.reset();
  return reading;
}

void SteppingParser::break_off() {
  broken_off_ = true;
  out_.end = {FinishReason::length};
}

void MessageJoiner::add(ReplyEvent::Kind kind, std::string_view text, Reply& out) {
  if (text.empty()) return;
  bool& has_text = kind == ReplyEvent::Kind::reasoning ? has_reasoning_ : has_content_;
  if (std::exchange(first_of_message_, false) && has_text) out.add(kind, "\n");
  out.add(kind, text);
  has_text = true;
}

}  // namespace nibble
