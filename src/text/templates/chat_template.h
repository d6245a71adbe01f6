#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/reply/reply.h"

struct BridgeTemplate;

namespace nibble {

inline constexpr uint64_t kMaxTemplateSteps = 100'000'000;
inline constexpr size_t kMaxRenderedBytes = size_t{64} << 20;

// Messages and tools in the shapes that chat templates read, which are those of OpenAI's chat.
struct Conversation {
  Json messages = Json::array();
  Json tools;      // a list, or null
  Json documents;  // likewise
  Json variables = Json::object();
  bool add_generation_prompt = true;
  bool continue_final_message = false;

  // A question that got no reply, because it was too long perhaps, is forgotten.
  void add_user_turn(std::string_view text);
  // Its content and its reasoning.
  void add_assistant_turn(const Reply& reply);
};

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
