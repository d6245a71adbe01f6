#pragma once

#include "text/templates/chat_template.h"

namespace nibble::testing {

inline constexpr std::string_view kQuestion = R"([{"role": "user", "content": "q"}])";

inline Conversation chat(std::string_view messages, std::string_view tools = "null") {
  Conversation conversation;
  conversation.messages = Json::parse(messages);
  conversation.tools = Json::parse(tools);
  return conversation;
}

}  // namespace nibble::testing
