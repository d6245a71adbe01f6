#pragma once

#include <string>

#include "checkpoint/config.h"

namespace nibble {

// Where the config of a multimodal wrapper keeps its language model's. A plain model's has no such member.
inline std::string text_config_key(const Config& model) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (model[key].is_object()) return key;
  }
  return "text_config";
}

}  // namespace nibble
