#pragma once

#include <optional>

#include "server/api/request/fields.h"
#include "text/grammar/grammar.h"

namespace nibble {

// From response_format, structured_outputs, or the guided_ fields that vLLM had before that.
std::optional<Grammar> read_output_grammar(const Fields& fields);

}  // namespace nibble
