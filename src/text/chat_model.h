#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace nibble {

class ChatTemplate;
struct Markup;

struct ChatOptions {
  std::string chat_template;            // a file or the template itself; empty takes the checkpoint's
  std::string content_format = "auto";  // --chat-template-content-format: auto, string or openai
  std::string template_kwargs;          // --default-chat-template-kwargs: a JSON object
  std::string tool_call_parser;         // these two are chosen from the model when empty
  std::string reasoning_parser;
};

// The text side of a checkpoint: its tokenizer, chat template and markup. Any thread may use it.
class ChatModel {
 public:
  // Throws for a broken file or option. What is merely missing is reported by the accessor that needs it.
  explicit ChatModel(const std::filesystem::path& folder, const ChatOptions& options = {}, bool with_tokenizer = true);
  ~ChatModel();

  bool has_tokenizer() const;
  bool has_template() const;
  // Empty unless the template cannot be used, or leaves out turns.
  const std::string& template_fault() const;
  void require_tokenizer() const;
  void require_template() const;
  const Tokenizer& tokenizer() const;
  const ChatTemplate& chat_template() const;
  // A template from elsewhere, with this model's special tokens and options.
  std::unique_ptr<ChatTemplate> compile_template(std::string_view source) const;
  const Markup& markup() const;

  // `configured`, which come from the generation config, and the tokens that end a reply by the tokenizer's account.
  std::vector<int32_t> end_tokens(std::vector<int32_t> configured) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
