#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "base/json.h"
#include "text/reply/calls/cursor.h"
#include "text/reply/reply.h"

namespace nibble {

// Calls that a grammar has shaped. They cannot be anything else, so their JSON is passed on as it comes.
class ShapedCalls {
 public:
  // The text is the arguments of `function`, or if that is empty, a list of calls.
  explicit ShapedCalls(std::string function) : function_(std::move(function)) {}

  // Fails if the text ends within a call's arguments.
  Reading push(std::string_view text, TextEnd end, Reply& out);

 private:
  bool take_head(TextEnd end, Reply& out);
  bool take_arguments(Reply& out);

  std::string function_;
  std::string pending_;
  JsonScanner scanner_;
  bool in_arguments_ = false;
  bool has_called_ = false;
};

}  // namespace nibble
