#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "text/templates/conversation.h"

struct BridgeTemplate;

namespace nibble {

inline constexpr uint64_t kMaxTemplateSteps = 100'000'000;
inline constexpr size_t kMaxRenderedBytes = size_t{64} << 20;

// How a message's content reaches the template. `automatic` leaves it as it came if the template can take it so.
enum class ContentFormat : uint8_t { automatic, string, parts };

// Renders the same bytes as transformers' apply_chat_template.
class ChatTemplate {
 public:
  // A checkpoint may have a second template, `tool_source`, for conversations with tools.
  ChatTemplate(std::string_view source, std::string_view tool_source, Json variables, ContentFormat format);

  std::string render(Conversation conversation) const;

 private:
  struct ContentForms {
    bool string = true;
    bool parts = false;
  };

  std::string run(const Json& variables) const;
  Json variables_for(Conversation conversation) const;
  bool shows_content(const std::string& role, const Json& content) const;
  void normalize_message(Json& message) const;

  std::shared_ptr<BridgeTemplate> compiled_;
  std::shared_ptr<BridgeTemplate> compiled_for_tools_;
  Json variables_;
  bool knows_developer_role_;
  std::map<std::string, ContentForms> forms_by_role_;
};

}  // namespace nibble
