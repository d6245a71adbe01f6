#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "base/json.h"
#include "text/reply/reply.h"

namespace nibble {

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

}  // namespace nibble
