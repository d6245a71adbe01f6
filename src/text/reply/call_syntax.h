#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/reply/reply.h"

namespace nibble {

// One way of writing tool calls.
struct CallSyntax {
  std::array<std::string_view, 2> opens;
  std::string_view close;  // or empty
  std::array<std::string_view, 4> inner_markers;
  bool may_be_bare = false;  // a reply that begins with '{' or '[' may be calls
  bool short_ids = false;    // the template takes only ids of nine letters and digits
  // Removes the calls from the front of `text`, which follows an opener. Gives none if they are malformed or
  // incomplete. Where values are not quoted, the schemas in `tools` decide their types.
  std::vector<ToolCall> (*read)(std::string_view& text, const Json& tools) = nullptr;
};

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
extern const CallSyntax kSeparatedCalls;

bool has_tool(const Json& tools, std::string_view name);

}  // namespace nibble
