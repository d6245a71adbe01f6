#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/reply/calls/call_syntax.h"
#include "text/reply/reply.h"

namespace nibble {

// Why a text ends where it does.
enum class TextEnd : uint8_t { more_may_come, cut_short, by_the_model };

// Tells calls from text that only looks like them. The less markup a call has, the more else must speak for it.
class CallFinder {
 public:
  // Both must outlive it.
  CallFinder(const CallSyntax& syntax, const Json& tools);

  std::string_view closer() const { return syntax_.close; }
  const std::vector<std::string_view>& openers() const { return openers_; }
  // How calls of the offered tools begin, with what each needs if it has no opener.
  const std::map<std::string, CallProof, std::less<>>& heads() const { return heads_; }

  // Removes the calls and their closer from the front of `text`, or leaves it and gives none.
  std::vector<ToolCall> take(std::string_view& text, CallProof proof, TextEnd end) const;

  // Whether an answer that begins so may be calls with no markers at all. Once false, more text never makes it true.
  bool may_be_unmarked(std::string_view beginning) const;
  // As take(), for the whole of such an answer.
  std::vector<ToolCall> take_unmarked(std::string_view& text, TextEnd end) const;

 private:
  bool are_offered(const std::vector<ToolCall>& calls) const;
  bool begins_bare(std::string_view text) const;
  bool take_opener(std::string_view& text) const;
  bool take_closer(std::string_view& text) const;
  bool take_end(std::string_view& text, CallProof proof, TextEnd end, bool offered) const;

  const CallSyntax& syntax_;
  const Json& tools_;
  std::vector<std::string_view> names_;  // of the tools whose calls need no opener
  std::vector<std::string_view> openers_;
  std::map<std::string, CallProof, std::less<>> heads_;
};

}  // namespace nibble
