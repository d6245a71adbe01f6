#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "base/json.h"
#include "text/reply/calls/call_syntax.h"
#include "text/reply/calls/cursor.h"
#include "text/reply/calls/literal_reader.h"
#include "text/reply/calls/tagged_arguments.h"

namespace nibble {

inline constexpr std::string_view kFence = "```";

// The start of a code fence, with its label.
bool take_fence(Cursor& in);

struct JsonCallHead {
  std::string name;
  std::string arguments_key;
};

// After a call's opening brace, takes `"name": "f", "arguments":`.
std::optional<JsonCallHead> take_json_head(Cursor& in);

// Reads one call. It reads other forms than that of its syntax too, as models borrow each other's. Slips are mended
// only in calls of the offered tools.
class CallReader {
 public:
  // The first two must outlive it. With a `recipient`, the text is a message to that function, and all of it arguments.
  CallReader(const CallSyntax& syntax, const Json& tools, std::string recipient = "")
      : syntax_(syntax), tools_(tools), recipient_(std::move(recipient)) {}

  // Adds to `members` what it has read of the arguments: a JSON object without its braces.
  Reading step(Cursor& in, std::string& members);
  // Known once there are members, or the call is done.
  const std::string& name() const { return head_.name; }

 private:
  enum class State : uint8_t { head, arguments, tail, done, failed };
  // What stands before the arguments, and so has to be closed after them.
  struct Head {
    std::string name;
    std::string arguments_key;  // of a call in JSON
    bool doubled = false;       // its brace, as Qwen 2.5's prompt shows it
    bool fenced = false;
    bool parenthesized = false;  // f({...})
  };

  // Each gives the next state.
  State read_head(Cursor& in, std::string& members);
  State read_named_head(Cursor& in);
  State read_message_head(Cursor& in);
  State read_unusual_json(Cursor& in, std::string& members);
  State begin_literal(std::string_view close);
  State read_arguments(Cursor& in, std::string& members);
  State read_tail(Cursor& in, std::string& members) const;
  State read_json_tail(Cursor& in, std::string& members) const;

  bool is_lenient() const;
  bool is_whole_without_arguments(Cursor& in) const;

  const CallSyntax& syntax_;
  const Json& tools_;
  std::string recipient_;
  State state_ = State::head;
  Head head_;
  std::variant<LiteralReader, TaggedArguments> arguments_;
  bool has_members_ = false;
};

}  // namespace nibble
