#include "text/reply/calls/call_syntax.h"

#include <fmt/core.h>

#include "text/reply/calls/literal_reader.h"

namespace nibble {
namespace {

constexpr CallHead kFunctionHead{"<function=", ">", CallProof::last};

constexpr CallTags kSeedTags{.open = "<seed:tool_call>", .close = "</seed:tool_call>", .padded = false};
constexpr CallTags kInvokeTags{.open = "<minimax:tool_call>",
                               .close = "</minimax:tool_call>",
                               .function = "invoke",
                               .function_close = "</invoke>",
                               .padded = false};
constexpr CallTags kAtemTags{.open = "<atem:function_calls>",
                             .close = "</atem:function_calls>",
                             .function = "atem:invoke",
                             .function_close = "</atem:invoke>",
                             .parameter = "atem:parameter",
                             .parameter_close = "</atem:parameter>",
                             .padded = false};

}  // namespace

std::string numbered_call_id(std::string_view name, size_t number) {
  return fmt::format("functions.{}:{}", name, number);
}

constinit const CallSyntax kHermesCalls{
    .opens = {"<tool_call>"}, .close = "</tool_call>", .heads = {{{R"({"name": ")", "\""}, {R"({"name":")", "\""}}}};

constinit const CallSyntax kKeyValueCalls{
    .opens = {"<tool_call>"},
    .close = "</tool_call>",
    .inner_markers = {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"},
    .heads = {{{"", "<arg_key>", CallProof::last}, {"", "\n<arg_key>", CallProof::last}}}};

constinit const CallSyntax kParameterCalls{.opens = {"<tool_call>"}, .close = "</tool_call>", .heads = {kFunctionHead}};

constinit const CallSyntax kBracedCalls{
    .opens = {"<|tool_call>"},
    .close = "<tool_call|>",
    .inner_markers = {kQuoteToken},
    .heads = {
        {{"call:", "{", CallProof::own_line}, {"call:", "(", CallProof::own_line}, {"<call>", "{", CallProof::last}}}};

constinit const CallSyntax kBareCalls{.opens = {"<|python_start|>", "<|python_tag|>"},
                                      .close = "<|python_end|>",
                                      .may_be_bare = true,
                                      .heads = {{{R"({"name": ")", "\"", CallProof::own_line},
                                                 {R"({"type": "function", "name": ")", "\"", CallProof::own_line},
                                                 kFunctionHead}}};

constinit const CallSyntax kPrefixedCalls{.opens = {"[TOOL_CALLS]"},
                                          .inner_markers = {"[CALL_ID]", "[ARGS]"},
                                          .ids = CallIds::nine_characters,
                                          .heads = {{{"", "[ARGS]", CallProof::last}}}};

constinit const CallSyntax kSeparatedCalls{
    .opens = {"<｜tool▁calls▁begin｜>"},
    .close = "<｜tool▁calls▁end｜>",
    .inner_markers = {deepseek_markers::kCallBegin, deepseek_markers::kSeparator, deepseek_markers::kCallEnd},
    .other_opens = {deepseek_markers::kCallBegin, "<｜tool_calls_begin｜>", "<｜tool calls begin｜>",
                    R"(<｜tool\_calls\_begin｜>)", "<｜tool▁calls｜>"}};

constinit const CallSyntax kFunctoolsCalls{.opens = {"functools[", "<|tool_call|>["},
                                           .other_opens = {"functools [", "<|tool_call|>", "<|tool_calls|>"},
                                           .other_closes = {"<|/tool_call|>", "<|/tool_calls|>"}};

constinit const CallSyntax kListedCalls{.opens = {"<|tool_call|>", "<tool_call>"}, .other_closes = {"</tool_call>"}};

constinit const CallSyntax kEnclosedListCalls{
    .opens = {"<TOOLCALL>"}, .close = "</TOOLCALL>", .heads = {{{R"([{"name": ")", "\""}}}};

constinit const CallSyntax kSectionCalls{
    .opens = {"<|tool_calls_section_begin|>"},
    .close = "<|tool_calls_section_end|>",
    .inner_markers = {kimi_markers::kCallBegin, kimi_markers::kArguments, kimi_markers::kCallEnd},
    .ids = CallIds::numbered,
    .other_opens = {kimi_markers::kCallBegin, "<|tool_call_section_begin|>"},
    .other_closes = {"<|tool_call_section_end|>"}};

constinit const CallSyntax kSeedCalls{
    .opens = {kSeedTags.open}, .close = kSeedTags.close, .tags = kSeedTags, .heads = {kFunctionHead}};

constinit const CallSyntax kInvokeCalls{.opens = {kInvokeTags.open},
                                        .close = kInvokeTags.close,
                                        .tags = kInvokeTags,
                                        .heads = {{{"<invoke name=\"", "\">", CallProof::last}}}};

constinit const CallSyntax kAtemCalls{.opens = {kAtemTags.open}, .close = kAtemTags.close, .tags = kAtemTags};

constinit const CallSyntax kPythonLineCalls{
    .opens = {"<function_calls>"}, .close = "</function_calls>", .line_for_each = true, .heads = {{{"", "("}}}};

constinit const CallSyntax kNamedTurnCalls{.opens = {"<|assistant|>"},
                                           .may_be_bare = true,
                                           .named_first = true,
                                           .heads = {{{"", "\n{", CallProof::own_line}}}};

}  // namespace nibble
