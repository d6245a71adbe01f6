#include "server/api/request/chat_body.h"

#include "text/prompt_images.h"
#include "text/templates/messages.h"

namespace nibble {
namespace {

// Of a Responses or a Messages part.
Json restate_image(const Fields& part, const char* field) {
  const Fields source = part.inner("source");
  Json url = source.has("url") ? source.get("url") : part.get("image_url");
  if (const std::optional<std::string> data = source.text("data")) url = "data:;base64," + *data;
  if (url.is_null()) refuse(field, "'{}' has an image with no URL or data. This server keeps no uploaded files", field);
  return {{"type", "input_image"}, {"image_url", std::move(url)}};
}

}  // namespace

std::string joined_text(const Json& content, const char* field, bool in_result) {
  if (content.is_string()) return content;
  if (!content.is_array() && !content.is_null()) refuse(field, "'{}' must be a string or a list of parts", field);
  std::string all;
  for (const Json& part : content) {
    const Fields fields(part, fmt::format("{}[].", field));
    const std::optional<std::string> text = fields.text(fields.has("refusal") ? "refusal" : "text");
    if (!text && !in_result) {
      refuse(field, "'{}' has a part of type {}, but this server takes text only there", field,
             printable(to_json_text(fields.get("type")), 60));
    }
    all = paragraphs(std::move(all), text ? std::string_view(*text) : kUnseenMedia);
  }
  return all;
}

Json function_tool(std::string_view name, const Json& description, const Json& parameters, bool strict) {
  Json function = {{"name", name}};
  if (!description.is_null()) function["description"] = description;
  if (!parameters.is_null()) function["parameters"] = parameters;
  if (strict) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

ChatBody::ChatBody(const Fields& fields, bool sees_images)
    : body_{{"messages", Json::array()}}, sees_images_(sees_images) {
  for (const char* name :
       {"model", "temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty",
        "repetition_penalty", "stop", "ignore_eos", "cache_salt", "priority", "chat_template_kwargs"}) {
    if (fields.has(name)) body_[name] = fields.get(name);
  }
}

Json& ChatBody::turn_of(const char* role) {
  Json& messages = body_["messages"];
  if (messages.empty() || messages.back()["role"] != role) messages.push_back({{"role", role}, {"content", ""}});
  return messages.back();
}

void ChatBody::add_paragraph(const char* role, const char* field, std::string_view text) {
  auto& all = turn_of(role).emplace(field, "").first->get_ref<std::string&>();
  all = paragraphs(std::move(all), text);
}

void ChatBody::add_content(Json& all, const Json& content, const char* field, bool in_result) const {
  const auto add_text = [&](const Json& more) {
    if (all.is_array() && all.back()["type"] != "text") all.push_back({{"type", "text"}, {"text", ""}});
    auto& text = (all.is_array() ? all.back()["text"] : all).get_ref<std::string&>();
    text = paragraphs(std::move(text), joined_text(more, field, in_result));
  };
  if (!content.is_array()) return add_text(content);
  for (const Json& part : content) {
    if (!is_image_part(part) || (in_result && !sees_images_)) {
      add_text(Json::array({part}));
      continue;
    }
    if (all.is_string() && all.get_ref<const std::string&>().empty()) all = Json::array();
    if (all.is_string()) all = Json::array({{{"type", "text"}, {"text", all}}});
    all.push_back(restate_image(Fields(part, fmt::format("{}[].", field)), field));
  }
}

void ChatBody::add_instruction(std::string_view text) {
  if (!text.empty()) add_paragraph("system", "content", text);
}

void ChatBody::add_reasoning(std::string_view text) {
  if (!text.empty()) add_paragraph("assistant", "reasoning", text);
}

void ChatBody::add_call(std::string_view id, std::string_view name, const Json& arguments) {
  turn_of("assistant")["tool_calls"].push_back(
      {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}});
}

void ChatBody::add_result(std::string_view id, const Json& content, const char* field) {
  body_["messages"].push_back({{"role", "tool"}, {"tool_call_id", id}, {"content", ""}});
  add_content(body_["messages"].back()["content"], content, field, true);
}

void ChatBody::choose_tool(std::string_view name) {
  body_["tool_choice"] = {{"type", "function"}, {"function", {{"name", name}}}};
}

void ChatBody::require_schema(const Json& schema) {
  body_["response_format"] = {{"type", "json_schema"}, {"json_schema", {{"schema", schema}}}};
}

}  // namespace nibble
