#pragma once

#include <optional>
#include <string_view>

namespace nibble {

// The class in Kimi's own Python, which reads tiktoken.model.
inline constexpr std::string_view kTiktokenClass = "TikTokenTokenizer";

// For these families transformers' AutoTokenizer overrules the class that a checkpoint names.
constexpr std::optional<std::string_view> tokenizer_class_of(std::string_view model_type) {
  if (model_type == "qwen2") return "Qwen2Tokenizer";
  for (const std::string_view family : {"qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"}) {
    if (model_type == family) return "Qwen3_5Tokenizer";
  }
  // Given a tokenizer.json, this one follows it, as TokenizersBackend does.
  if (model_type == "kimi_k25") return kTiktokenClass;
  for (const std::string_view family :
       {"glm4", "glm4_moe", "glm4_moe_lite", "granite", "granitemoehybrid", "minimax_m2", "ministral3", "mistral",
        "mistral3", "mixtral", "olmo2", "olmo3", "phi3"}) {
    if (model_type == family) return "TokenizersBackend";
  }
  return std::nullopt;
}

}  // namespace nibble
