#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace nibble {

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object, or the start of one if the reply broke off

  bool operator==(const ToolCall&) const = default;
};

struct ReplyEvent {
  // A call's text is the function's name. The pieces of its arguments follow it.
  enum class Kind : uint8_t { reasoning, content, call, arguments };

  Kind kind;
  std::string text;

  bool operator==(const ReplyEvent&) const = default;
};

enum class FinishReason : uint8_t { stop, length, tool_calls };

struct ReplyEnd {
  FinishReason reason = FinishReason::stop;
  std::variant<std::nullptr_t, int32_t, std::string> stop;  // the request's own stop token or string, if one ended it

  bool operator==(const ReplyEnd&) const = default;
};

// What a model said, or the part that has just become certain: in its order, without its markup, and in no API's shape.
struct Reply {
  std::vector<ReplyEvent> events;
  std::optional<ReplyEnd> end;

  // Text joins the last event if that is of its kind, so a sum does not depend on how the reply was cut.
  void add(ReplyEvent::Kind kind, std::string_view text);
  void add_reasoning(std::string_view text) { add(ReplyEvent::Kind::reasoning, text); }
  void add_content(std::string_view text) { add(ReplyEvent::Kind::content, text); }
  Reply& operator+=(const Reply& more);

  // All of one kind, for a message that keeps no order between kinds.
  std::string joined(ReplyEvent::Kind kind) const;
  std::vector<ToolCall> calls() const;

  bool operator==(const Reply&) const = default;
};

}  // namespace nibble
