#include "text/reply/call_syntax.h"

#include "text/reply/literal_reader.h"

namespace nibble {
namespace {

constexpr CallHead kFunctionHead{"<function=", ">", CallProof::last};

}  // namespace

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
    .inner_markers = {LiteralReader::kQuoteToken},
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
                                          .short_ids = true,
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

}  // namespace nibble
