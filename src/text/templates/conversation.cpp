#include "text/templates/conversation.h"

#include "base/utf8.h"

namespace nibble {

void Conversation::add_user_turn(std::string_view text) {
  if (!messages.empty() && messages.back()["role"] == "user") messages.erase(messages.size() - 1);
  messages.push_back({{"role", "user"}, {"content", to_valid_utf8(text)}});
}

void Conversation::add_assistant_turn(const Reply& reply) {
  messages.push_back({{"role", "assistant"}, {"content", reply.joined(ReplyEvent::Kind::content)}});
  if (const std::string reasoning = reply.joined(ReplyEvent::Kind::reasoning); !reasoning.empty()) {
    messages.back()["reasoning"] = reasoning;
  }
}

}  // namespace nibble
