#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/reply/markup.h"
#include "text/reply/reply.h"

namespace nibble {

// What follows the reasoning.
enum class ReplyForm : uint8_t {
  free,       // text, with calls in the model's own syntax if there are tools
  verbatim,   // text that a grammar shaped, in which nothing is markup; or, if there are tools, calls in its place
  call_list,  // calls that a grammar shaped, as a JSON list
  arguments,  // the arguments of one call, likewise
};

struct ReplyRules {
  Markup markup;
  ReplyStart start = ReplyStart::undecided;
  bool continues = false;  // a message that the prompt began
  ReplyForm form = ReplyForm::free;
  std::shared_ptr<const Json> tools;  // calls are looked for only if there are some
  std::string function;               // for ReplyForm::arguments
  size_t earlier_calls = 0;           // in the conversation
};

// Sorts a reply into reasoning, content and calls as it comes. The sum of what it gives depends on the text alone, not
// on how that was cut. Whitespace beside markup is dropped. A call whose meaning is not plain stays text, unless
// some of it has been given. Then the parser ends the reply as FinishReason::length, with that call unfinished, and
// reads no more.
class ReplyParser {
 public:
  virtual ~ReplyParser() = default;

  virtual Reply push(std::string_view text) = 0;
  // `cut_short` says that the model had not ended the reply itself.
  virtual Reply finish(bool cut_short) = 0;
  virtual bool in_reasoning() const = 0;
};

std::unique_ptr<ReplyParser> make_reply_parser(const ReplyRules& rules);

}  // namespace nibble
