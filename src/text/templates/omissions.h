#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>

#include "base/function_ref.h"
#include "text/templates/chat_template.h"

namespace nibble {

// What a template leaves out of a conversation.
struct Omissions {
  struct OfMessage {
    bool text = false;  // some of it
    size_t calls = 0;
  };

  std::map<size_t, OfMessage> messages;  // by index
  bool tools = false;
  bool documents = false;
};

// Empty if the template refuses the conversation.
using TryRender = FunctionRef<std::optional<std::string>(Conversation)>;

// Templates trim, escape and cut the text that they show, so this renders an outline of the conversation, with a number
// in place of each text. Reasoning, and the text beside a call, are not looked for: many models are trained without
// them.
std::optional<Omissions> find_omissions(const Conversation& conversation, TryRender render);

}  // namespace nibble
