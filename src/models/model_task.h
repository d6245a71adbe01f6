#pragma once

#include <cstdint>
#include <string>

namespace nibble {

// The last two are vLLM's pooling models. One that scores is a reranker, or cross-encoder.
enum class ModelTask : uint8_t { generate, embed, score };

// What a model is served for, and for a pooling model what is done to its texts and to its pooled rows.
struct TaskRules {
  ModelTask kind = ModelTask::generate;
  std::string prompt;  // goes before each text, or is a decoder's instruction for each pair
  bool decoder = false;
  bool answers_yes_or_no = false;       // as Qwen3-Reranker does
  bool has_pair_template = false;       // its chat template is known to be for pairs
  bool adds_generation_prompt = false;  // after a pair in a chat template

  int width = 0;            // of a pooled row. Of two logits, the score is the second less the first
  int dimensions = 0;       // if not 0, an embedding keeps only so many
  bool activation = false;  // an embedding gets length 1, and a score passes a sigmoid
};

}  // namespace nibble
