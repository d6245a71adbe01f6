#pragma once

#include <filesystem>
#include <string>

#include "base/json.h"

namespace nibble {

// The tokenizer.json that tokenizes as Kimi's Python does with `file`, its tiktoken.model. `config` is
// tokenizer_config.json, which names the special tokens.
std::string tiktoken_as_json(const std::filesystem::path& file, const Json& config);

}  // namespace nibble
