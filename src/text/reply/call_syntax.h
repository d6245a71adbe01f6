#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace nibble {

// What it takes, beside its own text, for a call to count as one.
enum class CallProof : uint8_t {
  none,      // it follows an opener
  last,      // a closer, or that no text follows
  own_line,  // a closer, or that it begins a line and no text follows
  closer,
};

// What stands around a tool's name at the start of a call, by which one that lacks its opener is found.
struct CallHead {
  std::string_view before;
  std::string_view after;
  CallProof proof = CallProof::closer;
};

// The markers of one way of writing tool calls. Unused ones are empty.
struct CallSyntax {
  std::array<std::string_view, 2> opens;
  std::string_view close;
  std::array<std::string_view, 4> inner_markers;
  bool may_be_bare = false;  // a reply that begins with '{' or '[' may be calls
  bool short_ids = false;    // the template takes only ids of nine letters and digits
  // What models also write, though their templates do not.
  std::array<std::string_view, 5> other_opens;
  std::array<std::string_view, 2> other_closes;
  std::array<CallHead, 3> heads;
};

namespace deepseek_markers {
inline constexpr std::string_view kCallBegin = "<｜tool▁call▁begin｜>";
inline constexpr std::string_view kSeparator = "<｜tool▁sep｜>";
inline constexpr std::string_view kCallEnd = "<｜tool▁call▁end｜>";
}  // namespace deepseek_markers

// <tool_call>{"name": "f", "arguments": {"k": 1}}</tool_call>
extern const CallSyntax kHermesCalls;
// <tool_call>f<arg_key>k</arg_key><arg_value>1</arg_value></tool_call>
extern const CallSyntax kKeyValueCalls;
// <tool_call><function=f><parameter=k>1</parameter></function></tool_call>
extern const CallSyntax kParameterCalls;
// <|tool_call>call:f{k:1,s:<|"|>text<|"|>}<tool_call|>
extern const CallSyntax kBracedCalls;
// [f(k=1), g()] or {"name": "f", "parameters": {"k": 1}}
extern const CallSyntax kBareCalls;
// [TOOL_CALLS]f[ARGS]{"k": 1} or [TOOL_CALLS][{"name": "f", "arguments": {"k": 1}}]
extern const CallSyntax kPrefixedCalls;
// <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"k": 1}<｜tool▁call▁end｜><｜tool▁calls▁end｜>
// Before V3.1, DeepSeek has function<｜tool▁sep｜>f and the arguments in a code fence between the same markers.
extern const CallSyntax kSeparatedCalls;
// functools[{"name": "f", "arguments": {"k": 1}}], or that list after <|tool_call|>
extern const CallSyntax kFunctoolsCalls;

}  // namespace nibble
