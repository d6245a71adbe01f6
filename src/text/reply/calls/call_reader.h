#pragma once

#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/reply/calls/call_syntax.h"
#include "text/reply/reply.h"

namespace nibble {

// Removes the calls from the front of `text`, which follows an opener. It reads other forms than that of `syntax` too,
// as models borrow each other's. Gives none if the first is malformed or incomplete. If `lenient`, the model has ended
// its reply, and what it left open is closed where the call ends.
std::vector<ToolCall> read_calls(std::string_view& text, const CallSyntax& syntax, const Json& tools, bool lenient);

}  // namespace nibble
