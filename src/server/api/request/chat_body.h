#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "server/api/request/fields.h"

namespace nibble {

// In place of an image or a file in a tool's result, which would otherwise fail every later turn.
inline constexpr std::string_view kUnseenMedia = "[An image or file, which this model cannot see]";

// Of a string or a list of parts, which give the same text. Outside a tool's result, what is not text is refused.
std::string joined_text(const Json& content, const char* field, bool in_result = false);

// An entry of a chat's tools.
Json function_tool(std::string_view name, const Json& description, const Json& parameters, bool strict);

// A request of another API, restated as a chat's body so that it is read in the same way.
class ChatBody {
 public:
  // Takes the model, the sampling fields and vLLM's extensions as they are.
  ChatBody(const Fields& fields, bool sees_images);

  Json& operator[](const char* name) { return body_[name]; }
  Fields fields() const { return Fields(body_); }

  // These five fill one message of their role, until another role speaks.
  void add_instruction(std::string_view text);
  void add_user_content(const Json& content) { add_content(turn_of("user")["content"], content, "content", false); }
  void add_reasoning(std::string_view text);
  void add_answer(std::string_view text) { add_paragraph("assistant", "content", text); }
  void add_call(std::string_view id, std::string_view name, const Json& arguments);
  void add_result(std::string_view id, const Json& content, const char* field);

  void add_tool(Json tool) { body_["tools"].push_back(std::move(tool)); }
  void choose_tool(std::string_view name);
  void require_schema(const Json& schema);

 private:
  Json& turn_of(const char* role);
  void add_paragraph(const char* role, const char* field, std::string_view text);
  // To a message's content, which stays a string unless it gets an image.
  void add_content(Json& all, const Json& content, const char* field, bool in_result) const;

  Json body_;
  bool sees_images_;
};

}  // namespace nibble
