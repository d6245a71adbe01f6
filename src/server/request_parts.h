#pragma once

#include <optional>

#include "checkpoint/generation_defaults.h"
#include "engine/request.h"
#include "server/api/fields.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply_parser.h"

// The groups of request fields that can be read on their own.
namespace nibble {

// Fields that would change the result, and that are not implemented.
void refuse_unsupported(const Fields& fields);

SamplingParams read_sampling(const Fields& fields, const GenerationDefaults& defaults, int vocab_size);

// From response_format or structured_outputs.
std::optional<Grammar> read_output_grammar(const Fields& fields);

// A checked list, or null.
const Json& read_tools(const Fields& fields);

// Sets the tools and the form in `rules`, and gives the grammar of a call that is required.
std::optional<Grammar> read_tool_choice(const Fields& fields, ReplyRules& rules);

}  // namespace nibble
