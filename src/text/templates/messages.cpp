#include "text/templates/messages.h"

#include <nlohmann/json.hpp>

namespace nibble {

bool is_instruction(const Json& message) { return message["role"] == "system" || message["role"] == "developer"; }

bool is_placeholder(const Json& part) {
  return part.contains("type") && part["type"] == "image" && part.contains("text") && part["text"].is_string();
}

size_t count_calls(const Json& message) { return message.contains("tool_calls") ? message["tool_calls"].size() : 0; }

std::string text_of(const Json& message) {
  std::string text;
  const Json& content = message["content"];
  for (const Json& part : content) {
    text.append(&part == &content.front() ? "" : "\n")
        .append((part.is_object() ? part["text"] : part).get_ref<const std::string&>());
  }
  return text;
}

std::string paragraphs(std::string first, std::string_view second) {
  if (!first.empty() && !second.empty()) first += "\n\n";
  first += second;
  return first;
}

}  // namespace nibble
