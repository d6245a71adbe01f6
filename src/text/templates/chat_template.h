#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/reply/reply.h"

namespace nibble {

// Templates differ in which of these they read.
inline constexpr std::array kReasoningFields = {"reasoning", "reasoning_content", "thinking"};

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
  size_t count_calls() const;
};

// How a message's content reaches the template. `automatic` leaves it as it came if the template can take it so.
enum class ContentFormat : uint8_t { automatic, string, parts };

// What goes around a call in JSON, where the template has no way of its own to write one.
struct CallForm {
  std::string_view open;
  std::string_view close;
  bool is_parsed = false;  // in replies, so that the model can be told to write it
};

// What a model's makers do in code of their own, before its template runs.
struct Customs {
  bool sorted_tools = false;       // by key, at every depth
  bool numbered_call_ids = false;  // see number_calls()
  bool calls_as_metadata = false;  // see write_calls_as_metadata()
};

// Renders the same bytes as transformers' apply_chat_template, unless the template would drop or refuse something that
// can be said in another way.
class ChatTemplate {
 public:
  // A checkpoint may have a second template, `tool_source`, for conversations with tools.
  ChatTemplate(std::string_view source, std::string_view tool_source, Json variables, ContentFormat format,
               CallForm call_form = {}, Customs customs = {});

  // Tools and calls that the template lacks are written into the messages: in short, if the prompt would not fit.
  std::string render(Conversation conversation, const std::function<bool(std::string_view)>& fits = {}) const;
  // It leaves out turns of the plainest chat, as a classifier's or a translator's may. Nothing is put back for it.
  bool is_selective() const { return coverage_ == Coverage::selective; }

 private:
  struct ContentForms {
    bool string = true;
    bool parts = false;
  };
  enum class Coverage : uint8_t { unknown, selective, whole };

  Json with_switch_renamed(Json variables) const;
  Json variables_for(Conversation conversation) const;
  std::optional<std::string> probe(Conversation conversation) const;
  bool shows_content(const std::string& role, const Json& content) const;
  void normalize_message(Json& message) const;
  void choose_content_form(Json& message) const;
  std::string run(Conversation conversation) const;
  std::optional<std::string> try_run(Conversation conversation) const;
  std::string finish(Conversation conversation) const;

  std::string source_;
  std::string tool_source_;
  Json variables_;
  CallForm call_form_;
  Customs customs_;
  std::map<std::string, ContentForms> forms_by_role_;
  Coverage coverage_ = Coverage::unknown;
  bool joins_late_instructions_ = false;  // the template would refuse, drop or move them
  std::string_view system_tools_field_;   // of a system message, if the template reads tools there: Phi-4's, Olmo 3's
};

}  // namespace nibble
