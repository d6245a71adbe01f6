#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/request.h"
#include "text/reply/markup.h"

namespace nibble {

using FilterPointer = std::shared_ptr<TokenFilter>;
using TokenSequences = std::vector<std::vector<int32_t>>;

FilterPointer allow_only(std::span<const int32_t> tokens, int vocab_size);

// Forbids these as the first token only.
FilterPointer forbid_at_start(std::span<const int32_t> tokens, int vocab_size);

// Forbids the last token of each sequence after its other tokens.
FilterPointer forbid_sequences(std::shared_ptr<const TokenSequences> sequences, int vocab_size);

// Allows what all of them allow. Null ones are left out, and the result is null if all are.
FilterPointer all_of(std::vector<FilterPointer> filters);

// Writes the marker that closes reasoning once that has run for `budget` tokens. Otherwise follows `inner`, if any.
FilterPointer limit_reasoning(const Tokenizer& tokenizer, const Markup& markup, ReplyStart start, int budget,
                              FilterPointer inner);

}  // namespace nibble
