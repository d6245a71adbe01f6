#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace nibble {

// The text of a token as tokenizer_config.json gives it, alone or in an object. Empty for anything else.
std::string token_text(const Json& value);

// The class that transformers would load, without "Fast".
std::string tokenizer_class(const Json& config);

// The pre-tokenizer that cuts text into the matches of `pattern`, and then spells their bytes.
Json split_into_bytes(std::string_view pattern, bool add_prefix_space);

// What transformers' AutoTokenizer makes of a tokenizer.json, given its config. Takes what bridge_tokenizer_describe
// writes, and gives what bridge_tokenizer_configure reads.
Json tokenizer_settings(const Json& description, const Json& config);

}  // namespace nibble
