#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

namespace nibble {

// Reads a terminal through libedit, with Emacs's keys unless ~/.editrc chooses others. It draws on standard error.
class LineEditor {
 public:
  struct Line {
    enum class Kind : uint8_t { entered, interrupted, end_of_input };

    Kind kind;
    std::string text;  // it may hold line breaks, from a paste or Alt-Enter
  };

  // With an empty path, the history lasts only as long as this does.
  explicit LineEditor(std::filesystem::path history_file);
  ~LineEditor();

  Line read(std::string prompt);
  void remember(const std::string& text);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// In the user's folder for state, as XDG names it. Empty if there is no home.
std::filesystem::path default_history_file();

}  // namespace nibble
