#include "text/templates/omissions.h"

#include <fmt/core.h>

#include <charconv>
#include <vector>

#include "base/strings.h"
#include "text/templates/messages.h"

namespace nibble {
namespace {

// Digits pass through every filter unchanged.
constexpr std::string_view kLabelStart = "9753186420";
constexpr size_t kLabelDigits = 8;

class Outline {
 public:
  explicit Outline(const Conversation& whole) {
    conversation_.variables = whole.variables;
    conversation_.add_generation_prompt = whole.add_generation_prompt;
    for (const Json& message : whole.messages) add_message(message);
    conversation_.tools = whole.tools.empty() ? whole.tools : Json::array({tool(label(Kind::tools))});
    const std::string document = whole.documents.empty() ? "" : label(Kind::documents);
    conversation_.documents =
        document.empty() ? whole.documents : Json::array({Json{{"title", document}, {"text", document}}});
  }

  const Conversation& conversation() const { return conversation_; }

  Omissions missing_from(std::string_view text) const {
    std::vector<bool> shown(labels_.size());
    for (size_t at = text.find(kLabelStart); at != std::string_view::npos; at = text.find(kLabelStart, at + 1)) {
      const std::string_view digits = text.substr(at + kLabelStart.size(), kLabelDigits);
      size_t number = shown.size();
      std::from_chars(digits.data(), digits.data() + digits.size(), number);
      if (number < shown.size()) shown[number] = true;
    }
    Omissions omissions;
    for (size_t number = 0; number < labels_.size(); ++number) {
      if (shown[number]) continue;
      switch (const Label& lost = labels_[number]; lost.kind) {
        case Kind::text: omissions.messages[lost.message].text = true; break;
        case Kind::call: ++omissions.messages[lost.message].calls; break;
        case Kind::tools: omissions.tools = true; break;
        case Kind::documents: omissions.documents = true; break;
      }
    }
    return omissions;
  }

 private:
  enum class Kind : uint8_t { text, call, tools, documents };
  struct Label {
    Kind kind;
    size_t message;
  };

  static Json tool(const std::string& name) {
    const Json parameters = {{"type", "object"}, {"properties", Json::object()}};
    return {{"type", "function"}, {"function", {{"name", name}, {"description", name}, {"parameters", parameters}}}};
  }

  std::string label(Kind kind) {
    labels_.push_back({kind, conversation_.messages.size()});
    return fmt::format("{}{:0{}}", kLabelStart, labels_.size() - 1, kLabelDigits);
  }

  void add_message(Json message) {
    const bool has_calls = message.contains("tool_calls");
    for (Json& part : message["content"]) {
      if (is_placeholder(part)) continue;
      Json& text = part.is_object() ? part["text"] : part;
      if (!trim(text.get_ref<const std::string&>()).empty()) text = has_calls ? "text" : label(Kind::text);
    }
    for (const char* name : kReasoningFields) {
      if (!message.contains(name) || !message[name].is_string()) continue;
      if (!message[name].get_ref<const std::string&>().empty()) message[name] = "reasoning";
    }
    if (has_calls) {
      for (Json& call : message["tool_calls"]) {
        // Some templates show a call's id in place of its name.
        const std::string name = label(Kind::call);
        call["function"] = {{"name", name}, {"arguments", {{"key", name}}}};
      }
    }
    conversation_.messages.push_back(std::move(message));
  }

  Conversation conversation_;
  std::vector<Label> labels_;
};

}  // namespace

std::optional<Omissions> find_omissions(const Conversation& conversation, TryRender render) {
  const Outline outline(conversation);
  const std::optional<std::string> text = render(outline.conversation());
  if (!text) return std::nullopt;
  Omissions omissions = outline.missing_from(*text);

  // The template may read fields that the outline lacks.
  const auto makes_no_difference = [&](Json Conversation::* field) {
    Conversation with_real = outline.conversation();
    with_real.*field = conversation.*field;
    return render(std::move(with_real)) == text;
  };
  omissions.tools = omissions.tools && makes_no_difference(&Conversation::tools);
  omissions.documents = omissions.documents && makes_no_difference(&Conversation::documents);
  return omissions;
}

}  // namespace nibble
