#pragma once

#include <optional>
#include <string_view>

namespace nibble {

// For these families transformers' AutoTokenizer overrules the class that a checkpoint names.
constexpr std::optional<std::string_view> tokenizer_class_of(std::string_view model_type) {
  if (model_type == "qwen2") return "Qwen2Tokenizer";
  for (const std::string_view family : {"glm4_moe", "mistral", "mixtral", "phi3"}) {
    if (model_type == family) return "TokenizersBackend";
  }
  return std::nullopt;
}

}  // namespace nibble
