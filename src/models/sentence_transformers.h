#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "models/blocks.h"

namespace nibble {

// What the files of the sentence-transformers library say of a checkpoint. Most have none.
struct SentenceTransformer {
  std::optional<Pooling> pooling;
  bool normalizes = false;
  std::vector<int> label_tokens;  // of a decoder that scores: any false one, and then the true one
  std::optional<bool> sigmoid;    // of a score
  int64_t max_tokens = 0;         // or none
  int dimensions = 0;             // likewise
  bool adds_generation_prompt = false;
  std::string prompt;
};

class Config;

// Refuses by name a module or a setting that is not implemented. `model` is config.json.
SentenceTransformer read_sentence_transformer(const std::filesystem::path& folder, const Config& model);

// As that library or vLLM spells it.
Pooling read_pooling(const Config& name);

}  // namespace nibble
