#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/calls/call_finder.h"
#include "text/reply/calls/call_reader.h"
#include "text/reply/reply.h"

namespace nibble {

// Reads one run of calls as its text comes, and decides when to send them, since what is sent cannot become text again.
// Calls of the offered tools that begin in the usual way flow once they have kCommitBytes of arguments. Any others wait
// for the text after them to prove them. So does the last brace of all, so that a call which goes wrong never looks
// whole.
class CallStream {
 public:
  // A few tokens. Talk of a call, and most false starts, have less.
  static constexpr size_t kCommitBytes = 32;

  // The finder must outlive it. With a `recipient`, the text is a message to that function.
  CallStream(const CallFinder& finder, CallProof proof, std::string recipient = "");

  // Never `unfinished` unless more may come.
  Reading push(std::string_view text, TextEnd end, Reply& out);
  bool has_sent() const { return sent_ > 0; }
  // When it is done, the text after the calls. When it has failed, all of the text.
  std::string_view rest() const { return std::string_view(text_).substr(state_ == State::done ? position_ : 0); }

 private:
  enum class State : uint8_t { start, call, joint, end, done, failed };

  // Each gives the next state.
  State step(Cursor& in);
  State read_start(Cursor& in);
  State begin_call();
  State read_call(Cursor& in);
  State give_up_call(Cursor& in);
  State read_joint(Cursor& in);
  State read_end(Cursor& in) const;

  bool are_offered() const { return offered_ >= calls_.size(); }
  bool may_flow() const;
  void send(Reply& out);

  const CallFinder& finder_;
  CallProof proof_;
  std::string recipient_;

  std::string text_;
  size_t position_ = 0;
  size_t wanted_size_ = 0;  // of the text, before a starved step is taken again
  State state_ = State::start;
  std::string_view wrapper_close_;
  bool fenced_ = false;
  bool listed_ = false;
  std::optional<CallReader> reader_;

  std::vector<ToolCall> calls_;  // with the members that have not been sent
  size_t whole_ = 0;             // these three count the first calls that are so
  size_t offered_ = 0;
  size_t sent_ = 0;
  size_t end_of_whole_ = 0;  // in the text
  size_t argument_bytes_ = 0;
};

}  // namespace nibble
