#pragma once

#include <optional>

#include "text/grammar/grammar.h"
#include "text/reply/markup.h"

// Grammars of tool calls. Tools are in the shape of OpenAI's chat.
namespace nibble {

// For a call that must be made, these two work with any model: the arguments of one tool, and
// [{"name": "f", "arguments": {...}}, ...]
Grammar arguments_grammar(const Json& tool);
Grammar call_list_grammar(const Json& tools, bool several);

// Lets the model choose between an answer and calls in its own markup. The arguments of a strict tool follow its
// schema. With no `answer`, any text is one, and text may stand around calls.
Grammar answer_or_calls_grammar(const std::optional<Grammar>& answer, const Json& tools, const Markup& markup,
                                bool several = true);

}  // namespace nibble
