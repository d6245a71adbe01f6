#include "text/reply/calls/call_finder.h"

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "text/reply/calls/call_reader.h"
#include "text/reply/calls/literal_reader.h"
#include "text/reply/calls/tool_schema.h"

namespace nibble {
namespace {

// Each head is looked for after every token.
constexpr size_t kMaxToolsWithHeads = 512;
// Enough of an answer for a wrapper and a name.
constexpr size_t kMaxBeginningBytes = 256;

// What models put around an answer that is only calls, in place of their markers.
struct Wrapper {
  std::string_view open;
  std::string_view close;
  bool python = false;
};

constexpr std::array<Wrapper, 8> kWrappers = {{{"```tool_code", "```", true},
                                               {"```json", "```"},
                                               {"```", "```"},
                                               {"<tools>", "</tools>"},
                                               {"<function>", "</function>"},
                                               {"<function_call>", "</function_call>"},
                                               {"<function-call>", "</function-call>"},
                                               {"", ""}}};

// Whether `text` begins with the parts, as far as it goes.
bool agrees(std::string_view text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    const size_t size = std::min(text.size(), part.size());
    if (text.substr(0, size) != part.substr(0, size)) return false;
    text.remove_prefix(size);
  }
  return true;
}

bool begins_with_bracket(std::string_view text) {
  return LiteralReader(text).next_is("{") || LiteralReader(text).next_is("[");
}

void skip_stray_brackets(std::string_view& text) {
  LiteralReader reader(text);
  while (reader.take("}") || reader.take("]") || reader.take(")")) {
  }
}

}  // namespace

CallFinder::CallFinder(const CallSyntax& syntax, const Json& tools)
    : syntax_(syntax), tools_(tools), openers_(syntax.opens.begin(), syntax.opens.end()) {
  // A grammar holds a call to its schema only if it begins in the usual way.
  if (!has_strict_tool(tools)) {
    openers_.insert(openers_.end(), syntax.other_opens.begin(), syntax.other_opens.end());
    names_ = tool_names(tools);
  }
  std::erase(openers_, "");
  names_.resize(std::min(names_.size(), kMaxToolsWithHeads));
  for (const CallHead& head : syntax.heads) {
    if (head.after.empty()) continue;
    for (const std::string_view name : names_) {
      heads_[std::string(head.before).append(name).append(head.after)] = head.proof;
    }
  }
}

bool CallFinder::are_offered(const std::vector<ToolCall>& calls) const {
  return std::ranges::all_of(calls, [&](const ToolCall& call) { return has_tool(tools_, call.name); });
}

bool CallFinder::take_opener(std::string_view& text) const {
  return std::ranges::any_of(openers_, [&](std::string_view opener) { return LiteralReader(text).take(opener); });
}

bool CallFinder::take_closer(std::string_view& text) const {
  const auto takes = [&](std::string_view closer) { return !closer.empty() && LiteralReader(text).take(closer); };
  return takes(syntax_.close) || std::ranges::any_of(syntax_.other_closes, takes);
}

// Judges calls by the text that follows them.
bool CallFinder::take_end(std::string_view& text, CallProof proof, TextEnd end, bool offered) const {
  skip_stray_brackets(text);
  if (take_closer(text)) return true;
  if (proof == CallProof::closer) return false;
  std::string_view rest = text;
  const bool reopens = take_opener(rest);
  if (trim_left(rest).empty() && end == TextEnd::by_the_model) {
    text = rest;  // a last opener was meant as the closer
    return true;
  }
  if (reopens || (proof == CallProof::none && syntax_.close.empty())) return true;
  // Text may follow on a line of its own, unless a later closer shows it to be part of the call.
  const std::string_view gap = text.substr(0, text.size() - trim_left(text).size());
  return proof == CallProof::none && offered && gap != text && contains(gap, "\n") && !contains(text, syntax_.close);
}

std::vector<ToolCall> CallFinder::take(std::string_view& text, CallProof proof, TextEnd end) const {
  for (const bool lenient : {false, true}) {
    if (lenient && end != TextEnd::by_the_model) break;
    std::string_view rest = text;
    take_opener(rest);  // written twice
    std::vector<ToolCall> calls = read_calls(rest, syntax_, tools_, lenient);
    const bool offered = are_offered(calls);
    if (calls.empty() || (!offered && (lenient || proof != CallProof::none))) continue;
    if (!take_end(rest, proof, end, offered)) continue;
    text = rest;
    return calls;
  }
  return {};
}

// Whether `text`, as far as it goes, begins as the syntax's calls do without their opener.
bool CallFinder::begins_bare(std::string_view text) const {
  if (!syntax_.named_first) return syntax_.may_be_bare && begins_with_bracket(text);
  text = trim_left(text);
  return std::ranges::any_of(tool_names(tools_), [&](std::string_view name) {
    return agrees(text, {name}) && agrees(trim_left(text.substr(std::min(name.size(), text.size()))), {"{"});
  });
}

bool CallFinder::may_be_unmarked(std::string_view beginning) const {
  if (begins_bare(beginning)) return true;
  std::string text(trim_left(beginning).substr(0, kMaxBeginningBytes));
  std::erase_if(text, [](char c) { return kWhitespace.find(c) != std::string_view::npos; });
  return text.empty() || std::ranges::any_of(kWrappers, [&](const Wrapper& wrapper) {
           const bool python = wrapper.python || (wrapper.open.empty() && syntax_.may_be_bare);
           return agrees(text, {wrapper.open}) && std::ranges::any_of(names_, [&](std::string_view name) {
                    return agrees(text, {wrapper.open, R"({"name":")", name, R"(",)"}) ||
                           agrees(text, {wrapper.open, R"([{"name":")", name, R"(",)"}) ||
                           (python && agrees(text, {wrapper.open, name, "("}));
                  });
         });
}

std::vector<ToolCall> CallFinder::take_unmarked(std::string_view& text, TextEnd end) const {
  std::string_view rest = text;
  LiteralReader reader(rest);
  const Wrapper& wrapper = *std::ranges::find_if(kWrappers, [&](const Wrapper& one) { return reader.take(one.open); });
  const std::string_view body = rest;
  std::vector<ToolCall> calls = read_calls(rest, syntax_, tools_, end == TextEnd::by_the_model);
  // A tool's name alone is an answer like any other.
  const bool has_brackets = body.substr(0, body.size() - rest.size()).find_first_of("{(") != std::string_view::npos;
  if (calls.empty() || !has_brackets || !are_offered(calls)) return {};
  skip_stray_brackets(rest);
  reader.take(wrapper.close);
  const bool is_usual_form = begins_bare(text);
  if (!take_closer(rest) && !is_usual_form && (!trim_left(rest).empty() || end != TextEnd::by_the_model)) return {};
  text = rest;
  return calls;
}

}  // namespace nibble
