#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/reply/calls/call_stream.h"
#include "text/reply/calls/shaped_calls.h"
#include "text/reply/reply_parser.h"

// What the reply parsers are made of.
namespace nibble {

inline constexpr size_t kNowhere = std::string_view::npos;

struct MarkerMatch {
  size_t at = kNowhere;
  std::string_view marker;
  size_t partial = 0;  // how many bytes at the end could begin a marker
};

// The first in the text. Empty markers are ignored.
MarkerMatch find_marker(std::string_view text, const std::vector<std::string_view>& markers);

// Holds the text that is not yet certain, and steps through it until no step can be taken.
class SteppingParser : public ReplyParser {
 public:
  explicit SteppingParser(ReplyRules rules)
      : rules_(std::move(rules)), shaped_(rules_.form == ReplyForm::arguments ? rules_.function : "") {}

  Reply push(std::string_view text) final;
  Reply finish(bool cut_short) final;

 protected:
  virtual bool step() = 0;

  bool ended() const { return end_ != TextEnd::more_may_come; }
  bool cut_short() const { return end_ == TextEnd::cut_short; }
  std::string take(size_t size);
  // How much of the pending text is sure not to belong to a marker.
  size_t certain_size(const MarkerMatch& match) const;
  // Content in any form but ReplyForm::free runs to the end of the reply.
  bool step_shaped();
  // Gives `stream_` the pending text, up to the marker that ends its message if there is one. When it has ended, the
  // text that it did not use is pending again.
  Reading read_calls(const MarkerMatch& message_end = {});

  ReplyRules rules_;
  std::string pending_;
  Reply out_;
  TextEnd end_ = TextEnd::more_may_come;
  std::optional<CallFinder> finder_;  // if calls are looked for
  std::optional<CallStream> stream_;  // while some are read

 private:
  void break_off();

  ShapedCalls shaped_;
  bool broken_off_ = false;
};

// Messages of one kind are joined by a line break.
class MessageJoiner {
 public:
  void begin_message() { first_of_message_ = true; }
  void add(ReplyEvent::Kind kind, std::string_view text, Reply& out);

 private:
  bool first_of_message_ = true;
  bool has_reasoning_ = false;
  bool has_content_ = false;
};

}  // namespace nibble
