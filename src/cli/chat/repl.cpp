#include "cli/chat/repl.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/os/environment.h"
#include "base/strings.h"
#include "cli/chat/answer.h"
#include "cli/chat/interrupt.h"

namespace nibble {
namespace {

using Kind = LineEditor::Line::Kind;

constexpr std::string_view kQuotes = R"(""")";
constexpr std::string_view kHelp =
    R"(  /system TEXT   Set the system prompt. Alone it shows it, and /system "" removes it
  /image FILE    Show a picture, or one at a URL, with the next message
  /clear         Forget the conversation, and keep the system prompt
  /bye           Leave; so does Ctrl-D
  /help          Show this

  Several lines  Paste them, put them between """ and """, press Alt-Enter, or end a line with \
  Ctrl-C         Stop the answer, or drop what is being typed
  Up, Ctrl-R     Recall or search earlier messages)";

// Where quotes open a block: at the start of a message, or of /system's text.
std::optional<size_t> opening_quotes(std::string_view text) {
  const size_t at = text.find(kQuotes);
  const bool opens = at != std::string_view::npos && (at == 0 || trim(text.substr(0, at)) == "/system");
  return opens ? std::optional(at) : std::nullopt;
}

bool has_open_block(std::string_view text) {
  const std::optional<size_t> at = opening_quotes(text);
  return at && !contains(text.substr(*at + kQuotes.size()), kQuotes);
}

std::string_view unquoted(std::string_view text) {
  const bool quoted = text.size() >= 2 * kQuotes.size() && text.starts_with(kQuotes) && text.ends_with(kQuotes);
  return quoted ? trim(text.substr(kQuotes.size(), text.size() - 2 * kQuotes.size())) : text;
}

// As many lines as belong together.
LineEditor::Line read_message(LineEditor& editor) {
  LineEditor::Line message = editor.read("> ");
  while (message.kind == Kind::entered && (has_open_block(message.text) || message.text.ends_with('\\'))) {
    if (!has_open_block(message.text)) message.text.pop_back();
    const LineEditor::Line more = editor.read(". ");
    message = {more.kind, message.text + '\n' + more.text};
  }
  return message;
}

// A message may well begin with a path.
bool is_command(std::string_view word) {
  return word.starts_with('/') && std::ranges::all_of(word.substr(1), [](char letter) {
           return (letter >= 'a' && letter <= 'z') || letter == '?';
         });
}

void set_system_prompt(Chat& chat, std::string_view text) {
  if (text.empty()) return tell(chat.system_prompt.empty() ? "There is no system prompt." : chat.system_prompt);
  chat.system_prompt = text == R"("")" ? "" : unquoted(text);
  tell(chat.system_prompt.empty() ? "The system prompt is removed." : "The system prompt is set.");
}

// As a shell would read it. A terminal quotes a file that is dropped on it, or escapes its spaces.
std::string file_named(std::string_view name) {
  if (name.empty()) fail("Name a file, as in /image photo.jpg");
  if (name.size() > 2 && name.front() == name.back() && (name.front() == '\'' || name.front() == '"')) {
    return std::string(name.substr(1, name.size() - 2));
  }
  const std::string path = replace_all(name, "\\ ", " ");
  return path.starts_with("~/") ? std::string(environment("HOME")) + path.substr(1) : path;
}

// False to leave.
bool obey(Chat& chat, std::string_view message) {
  const std::string_view word = message.substr(0, message.find_first_of(kWhitespace));
  if (word == "/bye" || word == "/exit" || word == "/quit") return false;
  if (word == "/help" || word == "/?") {
    tell(kHelp);
  } else if (word == "/clear") {
    chat.clear();
    tell("The conversation is forgotten.");
  } else if (word == "/image") {
    chat.add_image(file_named(trim(message.substr(word.size()))));
    tell("The image goes with the next message.");
  } else if (word == "/system") {
    set_system_prompt(chat, trim(message.substr(word.size())));
  } else if (is_command(word)) {
    tell(fmt::format("{} is not a command; /help lists them. To send it, put it between {} and {}.", word, kQuotes,
                     kQuotes));
  } else {
    chat.ask(unquoted(message));
  }
  return true;
}

}  // namespace

void chat_at_terminal(Chat& chat, LineEditor& editor) {
  const Interrupt between_turns(Interrupt::Waits::go_on);
  tell("Send a message. /help lists the commands, and Ctrl-D leaves.");
  for (LineEditor::Line line; (line = read_message(editor)).kind != Kind::end_of_input;) {
    const std::string message(trim(line.text));
    if (line.kind == Kind::interrupted) tell("Ctrl-D or /bye leaves.");
    if (line.kind == Kind::interrupted || unquoted(message).empty()) continue;
    editor.remember(message);
    try {
      if (!obey(chat, message)) return;
    } catch (const Error& error) {
      // One question that is too long should not cost a person the conversation.
      if (!chat.can_go_on()) throw;
      tell(error.what());
    }
    tell("");
  }
}

}  // namespace nibble
