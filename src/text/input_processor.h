#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/generation_defaults.h"
#include "images/image_processor.h"
#include "text/chat_model.h"
#include "text/generation_request.h"
#include "text/grammar/compiler.h"

namespace nibble {

SamplingParams default_sampling(const GenerationDefaults& defaults);

// Refuses a priority that the generator would not honour.
void check_priority(const Request& request, const Generator& generator);
// Refuses a text that is too long to tokenize. `field` is where it came from.
void check_text_size(std::string_view text, const Generator& generator, const char* field);

// Turns a request into work for the engine: renders it, tokenizes it, fits it to the context and compiles its grammar,
// which can take seconds. Any thread may use it.
class InputProcessor {
 public:
  // No request gets more tokens than `max_tokens_cap`.
  InputProcessor(const ChatModel& text, const Generator& generator, const GenerationDefaults& defaults,
                 std::optional<int> max_tokens_cap = {}, ImageInput images = {});

  PreparedRequest prepare(GenerationRequest request) const;
  // Only the tokens of its first prompt, however many there are.
  std::vector<int32_t> tokenize(GenerationRequest request) const;

 private:
  std::string render(GenerationRequest& request, bool for_context) const;
  void apply_defaults(GenerationRequest& request) const;
  std::vector<int32_t> encode(const GenerationRequest& request, std::string_view text) const;
  std::vector<int32_t> encode_for_context(const GenerationRequest& request, std::string_view text) const;
  int fit_to_context(const GenerationRequest& request, Prompt& prompt) const;
  void add_filters(const GenerationRequest& request, PreparedRequest& prepared) const;

  const ChatModel& text_;
  const Generator& generator_;
  GenerationDefaults defaults_;
  std::optional<int> max_tokens_cap_;
  ImageInput images_;
  std::vector<int32_t> end_tokens_;
  std::optional<GrammarCompiler> grammars_;
};

}  // namespace nibble
