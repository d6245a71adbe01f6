#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/reply/calls/call_syntax.h"
#include "text/reply/calls/cursor.h"

namespace nibble {

// Tells calls from text that only looks like them. The less markup a call has, the more else must speak for it.
class CallFinder {
 public:
  // Both must outlive it.
  CallFinder(const CallSyntax& syntax, const Json& tools);

  const CallSyntax& syntax() const { return syntax_; }
  const Json& tools() const { return tools_; }
  const std::vector<std::string_view>& openers() const { return openers_; }
  // How calls of the offered tools begin, with what each needs if it has no opener.
  const std::map<std::string, CallProof, std::less<>>& heads() const { return heads_; }

  // Whether an answer begins as the syntax's calls do without their opener.
  bool begins_bare(Cursor& in) const;
  // Whether one that begins so may be calls in some other form. Once false, more text never makes it true.
  bool may_be_whole_answer(std::string_view beginning) const;

  // Takes what may stand before calls, and gives what would close it.
  std::string_view take_start(Cursor& in, CallProof proof) const;
  // Judges calls by the text that follows them, and takes their closer. `offered` says that the request has their
  // tools.
  bool take_end(Cursor& in, CallProof proof, bool offered, std::string_view wrapper_close) const;

 private:
  bool take_opener(Cursor& in) const;
  bool take_closer(Cursor& in) const;

  const CallSyntax& syntax_;
  const Json& tools_;
  std::vector<std::string_view> names_;  // of the tools whose calls need no opener
  std::vector<std::string_view> openers_;
  std::map<std::string, CallProof, std::less<>> heads_;
};

}  // namespace nibble
