#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace nibble {

// What it takes, beside its own text, for a call to count as one.
enum class CallProof : uint8_t {
  none,      // it follows an opener
  last,      // a closer, or that no text follows
  own_line,  // a closer, or that it begins a line and no text follows
  closer,
  usual_start,   // nothing, since it begins the answer as the syntax's calls do without their opener
  whole_answer,  // it begins the answer in another way: a closer, or that no text follows
};

inline bool is_unmarked(CallProof proof) { return proof == CallProof::usual_start || proof == CallProof::whole_answer; }

// What stands around a tool's name at the start of a call, by which one that lacks its opener is found.
struct CallHead {
  std::string_view before;
  std::string_view after;
  CallProof proof = CallProof::closer;
};

// The tags of calls whose values stand unquoted. Markups that have none still read Qwen's.
struct CallTags {
  std::string_view open = "<tool_call>";
  std::string_view close = "</tool_call>";
  std::string_view function = "function";
  std::string_view function_close = "</function>";
  std::string_view parameter = "parameter";
  std::string_view parameter_close = "</parameter>";
  bool padded = true;  // a value stands on lines of its own
};

// The ids that a template needs back with earlier calls.
enum class CallIds : uint8_t {
  any,
  nine_characters,
  numbered,  // see numbered_call_id()
};

// The markers of one way of writing tool calls. Unused ones are empty.
struct CallSyntax {
  std::array<std::string_view, 2> opens;
  std::string_view close;
  std::array<std::string_view, 4> inner_markers;
  bool may_be_bare = false;    // a reply that begins with '{' or '[' may be calls
  bool named_first = false;    // or in place of those, one that begins with a tool's name and '{'
  bool line_for_each = false;  // only a line end stands between calls
  CallIds ids = CallIds::any;
  CallTags tags;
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

namespace kimi_markers {
inline constexpr std::string_view kCallBegin = "<|tool_call_begin|>";
inline constexpr std::string_view kArguments = "<|tool_call_argument_begin|>";
inline constexpr std::string_view kCallEnd = "<|tool_call_end|>";
}  // namespace kimi_markers

// functions.f:0, where `number` counts a conversation's earlier calls.
std::string numbered_call_id(std::string_view name, size_t number);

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
// <|tool_call|>[{"name": "f", "arguments": {"k": 1}}], or that list after <tool_call>
extern const CallSyntax kListedCalls;
// <TOOLCALL>[{"name": "f", "arguments": {"k": 1}}]</TOOLCALL>
extern const CallSyntax kEnclosedListCalls;
// <|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"k": 1}<|tool_call_end|>
// <|tool_calls_section_end|>
extern const CallSyntax kSectionCalls;
// <seed:tool_call><function=f><parameter=k>1</parameter></function></seed:tool_call>
extern const CallSyntax kSeedCalls;
// <minimax:tool_call><invoke name="f"><parameter name="k">1</parameter></invoke></minimax:tool_call>
extern const CallSyntax kInvokeCalls;
// The same within <atem:function_calls>, with "atem:" in each tag.
extern const CallSyntax kAtemCalls;
// <function_calls>f(k=1)\ng()</function_calls>
extern const CallSyntax kPythonLineCalls;
// f\n{"k": 1}<|assistant|>g\n{}, where the prompt has written the first opener
extern const CallSyntax kNamedTurnCalls;

}  // namespace nibble
