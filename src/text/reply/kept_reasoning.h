#pragma once

#include <memory>

#include "text/reply/reply_parser.h"

namespace nibble {

// Gives the reasoning that `inner` finds as content, between its markers, even if the prompt wrote the opener.
std::unique_ptr<ReplyParser> keep_reasoning_in_content(std::unique_ptr<ReplyParser> inner, const ReplyRules& rules);

}  // namespace nibble
