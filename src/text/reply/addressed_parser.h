#pragma once

#include <memory>

#include "text/reply/reply_parser.h"

namespace nibble {

// For Muse's messages: to=self<|message|>...<|eom|><|start|>assistant to=f<|message|><atem:function_calls>...
std::unique_ptr<ReplyParser> make_addressed_parser(const ReplyRules& rules);

}  // namespace nibble
