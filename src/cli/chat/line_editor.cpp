#include "cli/chat/line_editor.h"

#include <histedit.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/log/log.h"
#include "base/os/environment.h"
#include "cli/chat/interrupt.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxHistoryEntries = 1000;
// In this mode a terminal marks a paste, whose line breaks must not each send a message.
constexpr const char* kMarkPastes = "\x1b[?2004h";
constexpr const char* kStopMarkingPastes = "\x1b[?2004l";
constexpr std::wstring_view kEndOfPaste = L"\x1b[201~";

unsigned char insert_line_break(EditLine* editor, wint_t /*key*/) {
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

unsigned char insert_paste(EditLine* editor, wint_t /*key*/) {
  std::wstring text;
  for (wchar_t next = 0; !text.ends_with(kEndOfPaste); text += next) {
    if (el_wgetc(editor, &next) != 1) return CC_ERROR;
  }
  text.resize(text.size() - kEndOfPaste.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

}  // namespace

struct LineEditor::State {
  static char* prompt_of(EditLine* editor) {
    State* state = nullptr;
    el_get(editor, EL_CLIENTDATA, &state);
    return state->prompt.data();
  }

  template <class... Arguments>
  bool on_history(Arguments... arguments) {
    HistEvent ignored;
    return history(entries.get(), &ignored, arguments...) >= 0;
  }

  // A file that cannot be read, as one of another version, must not be written over either.
  void load_history() {
    if (std::error_code ignored; file.empty() || fs::is_empty(file, ignored) || !fs::exists(file, ignored)) return;
    on_history(H_CLEAR);
    if (!on_history(H_LOAD, file.c_str())) give_up_on_file("read");
  }

  // Under another name first, as other chats read it.
  void save_history() {
    if (file.empty()) return;
    const fs::path draft = fmt::format("{}.{}", file.string(), getpid());
    std::error_code error;
    fs::create_directories(file.parent_path(), error);
    const bool written = on_history(H_SAVE, draft.c_str());
    if (written) fs::rename(draft, file, error);
    if (!written || error) give_up_on_file("write");
  }

  void give_up_on_file(std::string_view verb) {
    log_warning("cannot {} {}, so this chat's history is not kept", verb, std::exchange(file, {}).string());
  }

  fs::path file;
  std::string prompt;
  std::unique_ptr<History, void (*)(History*)> entries{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor{el_init("nibble", stdin, stderr, stderr), el_end};
};

LineEditor::LineEditor(fs::path history_file) {
  // Models read UTF-8, and under a plain locale libedit would drop all but ASCII.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  // A bundled ncurses looks only where it was built. The empty entry is that place.
  setenv("TERMINFO_DIRS", ":/etc/terminfo:/lib/terminfo:/usr/share/terminfo", /*replace=*/0);
  state_ = std::make_unique<State>(std::move(history_file));
  state_->on_history(H_SETSIZE, kMaxHistoryEntries);
  state_->on_history(H_SETUNIQUE, 1);
  state_->load_history();

  EditLine* editor = state_->editor.get();
  el_set(editor, EL_CLIENTDATA, state_.get());
  el_set(editor, EL_PROMPT, State::prompt_of);
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_HIST, history, state_->entries.get());
  el_wset(editor, EL_ADDFN, L"line-break", L"Insert a line break", insert_line_break);
  el_wset(editor, EL_ADDFN, L"paste", L"Insert a bracketed paste", insert_paste);
  for (const auto& [keys, action] : {std::pair("^[^J", "line-break"), std::pair("^[^M", "line-break"),
                                     std::pair("^[[200~", "paste"), std::pair("^R", "em-inc-search-prev"),
                                     std::pair("^W", "ed-delete-prev-word"), std::pair("^[[3~", "ed-delete-next-char"),
                                     std::pair("^[[1~", "ed-move-to-beg"), std::pair("^[[4~", "ed-move-to-end"),
                                     std::pair("^[[1;5D", "ed-prev-word"), std::pair("^[[1;5C", "em-next-word")}) {
    el_set(editor, EL_BIND, keys, action, nullptr);
  }
  el_source(editor, nullptr);
}

LineEditor::~LineEditor() = default;

LineEditor::Line LineEditor::read(std::string prompt) {
  state_->prompt = std::move(prompt);
  const Interrupt interrupt(Interrupt::Waits::end);
  // libedit would show the prompt first, and keys typed in between would be echoed twice.
  el_set(state_->editor.get(), EL_PREP_TERM, 1);
  std::fputs(kMarkPastes, stderr);
  int count = 0;
  const char* text = el_gets(state_->editor.get(), &count);
  std::fputs(kStopMarkingPastes, stderr);
  if (text == nullptr) {
    std::fputs("\n", stderr);
    return {Interrupt::came() ? Line::Kind::interrupted : Line::Kind::end_of_input};
  }
  Line line{Line::Kind::entered, text};
  if (line.text.ends_with('\n')) line.text.pop_back();
  return line;
}

// Other chats may have added to the file.
void LineEditor::remember(const std::string& text) {
  state_->load_history();
  state_->on_history(H_ENTER, text.c_str());
  state_->save_history();
}

fs::path default_history_file() {
  if (const fs::path state = environment("XDG_STATE_HOME"); state.is_absolute()) return state / "nibble/history";
  const fs::path home = environment("HOME");
  return home.empty() ? home : home / ".local/state/nibble/history";
}

}  // namespace nibble
