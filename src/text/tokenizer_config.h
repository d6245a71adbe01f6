#pragma once

#include <string>

#include "base/json.h"

namespace nibble {

// The text of a token as tokenizer_config.json gives it, alone or in an object. Empty for anything else.
std::string token_text(const Json& value);

// What transformers' AutoTokenizer makes of a tokenizer.json, given its config. Takes what bridge_tokenizer_describe
// writes, and gives what bridge_tokenizer_configure reads.
Json tokenizer_settings(const Json& description, const Json& config);

}  // namespace nibble
