#include "text/reply/calls/call_finder.h"

#include <algorithm>
#include <array>

#include "base/strings.h"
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

bool CallFinder::take_opener(Cursor& in) const {
  return std::ranges::any_of(openers_, [&](std::string_view opener) { return in.take(opener); });
}

bool CallFinder::take_closer(Cursor& in) const {
  const auto takes = [&](std::string_view closer) { return !closer.empty() && in.take(closer); };
  return takes(syntax_.close) || std::ranges::any_of(syntax_.other_closes, takes);
}

std::string_view CallFinder::take_start(Cursor& in, CallProof proof) const {
  if (is_unmarked(proof)) {
    return std::ranges::find_if(kWrappers, [&](const Wrapper& wrapper) { return in.take(wrapper.open); })->close;
  }
  take_opener(in);  // written twice
  return "";
}

bool CallFinder::take_end(Cursor& in, CallProof proof, bool offered, std::string_view wrapper_close) const {
  if (!offered && proof != CallProof::none) return false;
  // A tool's name alone is an answer like any other.
  if (is_unmarked(proof) && in.since(0).find_first_of("{(") == std::string_view::npos) return false;
  while (in.take("}") || in.take("]") || in.take(")")) {
  }
  if (!wrapper_close.empty()) in.take(wrapper_close);
  if (take_closer(in) || proof == CallProof::usual_start) return true;
  if (proof == CallProof::closer) return false;
  if (proof == CallProof::whole_answer) return in.at_models_end();

  const size_t end = in.position();
  const bool reopens = take_opener(in);
  if (in.at_models_end()) return true;  // a last opener was meant as the closer
  in.move_to(end);
  if (reopens || (proof == CallProof::none && syntax_.close.empty())) return true;
  if (proof != CallProof::none || !offered || in.at_end()) return false;
  // Text may follow on a line of its own, unless a later closer shows it to be part of the call.
  in.skip_any_of(" \t\r");
  return in.starts_with("\n") && !in.skip_to(syntax_.close);
}

bool CallFinder::begins_bare(Cursor& in) const {
  if (!syntax_.named_first) return syntax_.may_be_bare && (in.next_is("{") || in.next_is("["));
  const size_t start = in.position();
  return std::ranges::any_of(tool_names(tools_), [&](std::string_view name) {
    const bool begins = in.take(name) && in.next_is("{");
    in.move_to(start);
    return begins;
  });
}

bool CallFinder::may_be_whole_answer(std::string_view beginning) const {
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

}  // namespace nibble
