#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "images/image_processor.h"
#include "text/generation_request.h"
#include "text/tokenizer.h"

namespace nibble {

// Whether a part of a message's content is one, in any of the spellings that chats have.
bool is_image_part(const Json& part);

// The images of one conversation, on their way into its prompt.
class PromptImages {
 public:
  // Reads them, and leaves parts in their place that a template takes. It stops at one that passes the context.
  PromptImages(GenerationRequest& request, const ImageInput& input, int context);

  // Replaces the placeholders in what the template gave.
  std::string expand(std::string text) const;
  // In the tokens of that.
  std::vector<PromptImage> locate(std::span<const int32_t> tokens, const Tokenizer& tokenizer) const;

 private:
  const ImageRules* rules_ = nullptr;
  const char* field_;
  std::vector<std::shared_ptr<const ProcessedImage>> images_;
  MemoryLease memory_;
};

}  // namespace nibble
