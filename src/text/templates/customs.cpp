#include "text/templates/customs.h"

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "text/reply/calls/call_syntax.h"
#include "text/request_error.h"
#include "text/templates/messages.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

const std::string& name_of(const Json& call) {
  const Json& name = call["function"]["name"];
  if (!name.is_string()) refuse("messages", "the name of a tool call must be a string, not {}", name.type_name());
  return name.get_ref<const std::string&>();
}

}  // namespace

void sort_keys(Json& value) {
  if (!value.is_structured()) return;
  for (Json& inner : value) sort_keys(inner);
  if (!value.is_object()) return;
  std::map<std::string, Json> sorted;
  for (const auto& [key, inner] : value.items()) sorted.emplace(key, std::move(inner));
  value = Json::object();
  for (auto& [key, inner] : sorted) value.emplace(key, std::move(inner));
}

void number_calls(Json& messages) {
  size_t count = 0;
  // Clients repeat ids, or give none. So a result answers the first open call with its id, of the latest turn with one.
  std::multimap<Json, std::string> open;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      for (const Json& call : message["tool_calls"]) open.erase(call.value("id", Json()));
      for (Json& call : message["tool_calls"]) {
        const std::string id = numbered_call_id(name_of(call), count++);
        open.emplace(std::exchange(call["id"], id), id);
      }
    } else if (message["role"] == "tool") {
      const Json given = message.value("tool_call_id", Json());
      const auto call = open.lower_bound(given);
      if (call == open.end() || call->first != given) continue;
      message["tool_call_id"] = call->second;
      if (const auto next = std::next(call); next != open.end() && next->first == given) open.erase(call);
    }
  }
}

void write_calls_as_metadata(Json& messages) {
  Json rewritten = Json::array();
  for (Json& message : messages) {
    if (message["role"] == "tool") message["role"] = "observation";
    const Json calls = message.value("tool_calls", Json::array());
    message.erase("tool_calls");
    if (calls.empty() || !text_of(message).empty()) rewritten.push_back(std::move(message));
    for (const Json& call : calls) {
      rewritten.push_back({{"role", "assistant"},
                           {"metadata", name_of(call)},
                           {"content", python_dumps(call["function"]["arguments"])}});
    }
  }
  messages = std::move(rewritten);
}

}  // namespace nibble
