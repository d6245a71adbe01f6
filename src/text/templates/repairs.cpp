#include "text/templates/repairs.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <utility>

#include "base/strings.h"
#include "text/request_error.h"
#include "text/templates/messages.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

bool is_result(const Json& message) { return message["role"] == "tool" || message["role"] == "function"; }

// Content keeps its form, which may be the only one that the template reads.
void add_paragraph(Json& message, std::string_view text) {
  Json& content = message["content"];
  if (content.is_null()) content = "";
  if (content.is_array() && (content.empty() || is_placeholder(content.back()))) {
    content.push_back({{"type", "text"}, {"text", ""}});
  }
  auto& last = (content.is_array() ? content.back()["text"] : content).get_ref<std::string&>();
  last = paragraphs(std::move(last), text);
}

void prepend_to_first_question(Json& messages, const std::string& text) {
  auto user = std::ranges::find_if(messages, [](const Json& message) { return message["role"] == "user"; });
  if (user == messages.end()) user = messages.insert(messages.begin(), Json{{"role", "user"}, {"content", ""}});
  (*user)["content"] = paragraphs(text, text_of(*user));
}

void add_instruction(Json& messages, const std::string& text) {
  // An empty one may be of a kind that the template drops.
  if (is_instruction(messages[0]) && !trim(text_of(messages[0])).empty()) {
    messages[0]["content"] = paragraphs(text_of(messages[0]), text);
  } else {
    prepend_to_first_question(messages, text);
  }
}

// Removes the system messages that are left out, and gives their text.
std::string take_lost_instructions(Json& messages, const Omissions& omissions) {
  std::string text;
  Json kept = Json::array();
  for (size_t i = 0; i < messages.size(); ++i) {
    if (omissions.messages.contains(i) && is_instruction(messages[i])) {
      text = paragraphs(std::move(text), text_of(messages[i]));
    } else {
      kept.push_back(std::move(messages[i]));
    }
  }
  messages = std::move(kept);
  return text;
}

// Each call gets a message of its own, followed by its result.
bool separate_calls(Json& messages) {
  if (std::ranges::none_of(messages, [](const Json& message) { return count_calls(message) > 1; })) return false;
  Json separated = Json::array();
  for (size_t at = 0; at < messages.size();) {
    Json message = std::move(messages[at++]);
    if (count_calls(message) < 2) {
      separated.push_back(std::move(message));
      continue;
    }
    std::multimap<Json, Json> results;
    for (; at < messages.size() && is_result(messages[at]); ++at) {
      const Json id = messages[at].value("tool_call_id", Json());
      results.emplace(id, std::move(messages[at]));
    }
    for (const Json& call : std::exchange(message["tool_calls"], {})) {
      message["tool_calls"] = Json::array({call});
      separated.push_back(std::exchange(message, {{"role", "assistant"}, {"content", ""}}));
      const Json id = call.value("id", Json());
      if (const auto result = results.lower_bound(id); result != results.end() && result->first == id) {
        separated.push_back(std::move(results.extract(result).mapped()));
      }
    }
    for (auto& [id, result] : results) separated.push_back(std::move(result));
  }
  messages = std::move(separated);
  return true;
}

// For templates that insist on nine letters or digits.
bool shorten_call_ids(Json& messages) {
  std::map<Json, size_t> numbers;
  const auto shorten = [&](Json& id) {
    id = fmt::format("call{:05}", numbers.emplace(id, numbers.size()).first->second);
  };
  for (Json& message : messages) {
    if (is_result(message)) shorten(message["tool_call_id"]);
    for (size_t i = 0; i < count_calls(message); ++i) shorten(message["tool_calls"][i]["id"]);
  }
  return !numbers.empty();
}

// For templates that add the arguments to a string.
bool spell_out_arguments(Json& messages) {
  bool changed = false;
  for (Json& message : messages) {
    for (size_t i = 0; i < count_calls(message); ++i) {
      Json& arguments = message["tool_calls"][i]["function"]["arguments"];
      arguments = python_dumps(arguments);
      changed = true;
    }
  }
  return changed;
}

// For templates that allow only one system message, at the start.
bool keep_one_instruction(Json& messages) {
  if (std::none_of(std::next(messages.begin()), messages.end(), is_instruction)) return false;
  join_late_instructions(messages);
  const auto first_turn = std::ranges::find_if_not(messages, is_instruction);
  if (first_turn == messages.begin()) return true;
  for (auto other = std::next(messages.begin()); other != first_turn; ++other) {
    add_paragraph(messages[0], text_of(*other));
  }
  messages.erase(std::next(messages.begin()), first_turn);
  return true;
}

void join_parts(Json& messages, const Omissions& omissions) {
  for (const auto& [index, lost] : omissions.messages) {
    if (lost.text) messages[index]["content"] = text_of(messages[index]);
  }
}

// Some templates show calls only where the content is null.
void part_calls_from_text(Json& messages, const Omissions& omissions) {
  Json parted = Json::array();
  for (size_t i = 0; i < messages.size(); ++i) {
    Json& message = messages[i];
    if (omissions.messages.contains(i) && count_calls(message) > 0) {
      if (const std::string text = text_of(message); !text.empty()) {
        parted.push_back({{"role", message["role"]}, {"content", text}});
      }
      message["content"] = nullptr;
    }
    parted.push_back(std::move(message));
  }
  messages = std::move(parted);
}

void merge_instructions(Json& messages, const Omissions& omissions) {
  const std::string text = take_lost_instructions(messages, omissions);
  if (text.empty()) return;
  if (messages.empty() || !is_instruction(messages[0])) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
  }
  messages[0]["content"] = paragraphs(text_of(messages[0]), text);
}

void give_instructions_to_user(Json& messages, const Omissions& omissions) {
  const std::string text = take_lost_instructions(messages, omissions);
  if (!text.empty()) prepend_to_first_question(messages, text);
}

// Results become a user's turn, and those that follow one another share it.
void write_calls_as_text(Json& messages, const Omissions& omissions, const CallForm& form, bool brief) {
  Json rewritten = Json::array();
  bool after_result = false;
  for (size_t i = 0; i < messages.size(); ++i) {
    Json& message = messages[i];
    const bool lost = omissions.messages.contains(i);
    const bool lost_result = lost && is_result(message);
    if (lost && count_calls(message) > 0) {
      std::string text = text_of(message);
      for (const Json& call : brief ? Json::array() : message["tool_calls"]) {
        const Json shown = {{"name", call["function"]["name"]}, {"arguments", call["function"]["arguments"]}};
        text.append(text.empty() ? "" : "\n").append(form.open).append(python_dumps(shown)).append(form.close);
      }
      message["content"] = text;
      message.erase("tool_calls");
    }
    if (lost_result) {
      if (!after_result) rewritten.push_back({{"role", "user"}, {"content", ""}});
      rewritten.back()["content"].get_ref<std::string&>().append(after_result ? "\n" : "") +=
          "<tool_response>\n" + text_of(message) + "\n</tool_response>";
    } else {
      rewritten.push_back(std::move(message));
    }
    after_result = lost_result;
  }
  messages = std::move(rewritten);
}

const Json& function_of(const Json& tool) { return tool.contains("function") ? tool["function"] : tool; }
const Json& function_of(Json&&) = delete;

std::string signature(const Json& function) {
  const Json::json_pointer properties("/parameters/properties");
  std::string names;
  if (function.contains(properties)) {
    for (const auto& [name, schema] : function[properties].items()) names += (names.empty() ? "" : ", ") + name;
  }
  return fmt::format("{}({})", function.value("name", ""), names);
}

}  // namespace

void join_late_instructions(Json& messages) {
  Json joined = Json::array();
  bool begun = false;
  bool after_instruction = false;
  for (Json& message : messages) {
    const bool late = begun && is_instruction(message);
    begun = begun || !is_instruction(message);
    // Some templates insist that the user and the assistant take turns.
    const bool same_turn = after_instruction && message["role"] == "user" && joined.back()["role"] == "user";
    if (same_turn || (late && joined.back()["role"] != "assistant")) {
      add_paragraph(joined.back(), text_of(message));
    } else if (!late || !text_of(message).empty()) {
      if (late) message["role"] = "user";
      joined.push_back(std::move(message));
    }
    after_instruction = late;
  }
  messages = std::move(joined);
}

void restore_messages(Conversation& conversation, Omissions omissions, const CallForm& form, bool brief,
                      TryRender render) {
  // From the least change to the greatest.
  const std::array<std::function<void(Json&, const Omissions&)>, 6> repairs = {
      join_parts,
      [](Json& messages, const Omissions&) { separate_calls(messages); },
      part_calls_from_text,
      merge_instructions,
      give_instructions_to_user,
      [&](Json& messages, const Omissions& lost) { write_calls_as_text(messages, lost, form, brief); }};
  for (const auto& repair : repairs) {
    if (omissions.messages.empty()) return;
    Conversation trial = conversation;
    repair(trial.messages, omissions);
    if (trial.messages == conversation.messages) continue;
    std::optional<Omissions> left = find_omissions(trial, render);
    if (!left || left->messages.size() >= omissions.messages.size()) continue;
    conversation = std::move(trial);
    omissions = *std::move(left);
  }
  if (omissions.messages.empty()) return;
  refuse("messages",
         "the chat template leaves out a message with the role {}, so the model would answer without it. Change its "
         "role or its place, or give the server another template with --chat-template.",
         printable(conversation.messages[omissions.messages.begin()->first]["role"].dump(), 60));
}

void write_tools_into_prompt(Conversation& conversation, const CallForm& form, bool brief) {
  std::string text = brief ? "Tools:" : "You can call these functions:";
  for (const Json& tool : conversation.tools) {
    text += brief ? " " + signature(function_of(tool)) : "\n" + python_dumps(function_of(tool));
  }
  if (!brief && form.is_parsed) {
    text +=
        fmt::format("\nTo call one, write:\n{}{}{}", form.open, R"({"name": NAME, "arguments": OBJECT})", form.close);
  }
  add_instruction(conversation.messages, text);
}

void write_documents_into_prompt(Conversation& conversation) {
  std::string text = "Documents:";
  for (const Json& document : conversation.documents) text += "\n" + python_dumps(document);
  add_instruction(conversation.messages, text);
}

void attach_tools_to_system_message(Conversation& conversation, std::string_view field) {
  Json& messages = conversation.messages;
  if (messages[0]["role"] != "system") messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
  Json functions = Json::array();
  for (const Json& tool : conversation.tools) functions.push_back(function_of(tool));
  messages[0][field] = python_dumps(functions);
}

bool complete_tools(Json& tools) {
  bool changed = false;
  const auto fill = [&](Json& object, const char* key, const Json& value) -> Json& {
    if (!object.is_object()) return object;
    changed = changed || object[key].is_null();
    return object[key].is_null() ? object[key] = value : object[key];
  };
  for (Json& tool : tools) {
    Json& function = tool.contains("function") ? tool["function"] : tool;
    fill(function, "description", "");
    Json& properties = fill(fill(function, "parameters", {{"type", "object"}}), "properties", Json::object());
    for (Json& property : properties) fill(property, "description", "");
  }
  return changed;
}

std::vector<std::string_view> other_efforts(const Json& effort) {
  constexpr std::array kLevels = {"minimal", "low", "medium", "high", "xhigh", "max"};
  const auto own = std::ranges::find_if(kLevels, [&](const char* level) { return effort == level; }) - kLevels.begin();
  std::vector<std::string_view> others;
  for (int distance = 1; distance < std::ssize(kLevels) && own < std::ssize(kLevels); ++distance) {
    if (own + distance < std::ssize(kLevels)) others.emplace_back(kLevels[own + distance]);
    if (own >= distance) others.emplace_back(kLevels[own - distance]);
  }
  return others;
}

std::span<const MessageRewrite> message_rewrites() {
  static constexpr std::array<MessageRewrite, 4> kRewrites = {keep_one_instruction, separate_calls, shorten_call_ids,
                                                              spell_out_arguments};
  return kRewrites;
}

}  // namespace nibble
