#include "cli/commands/text_windows.h"

#include <algorithm>

#include "base/os/text_file.h"
#include "cli/commands/sample_text.h"
#include "cli/startup.h"

namespace nibble {
namespace {

constexpr int kWindowTokens = 512;

// Each window starts as the text does, with any token that the tokenizer puts first.
Windows cut_windows(const Tokenizer& tokenizer, const std::string& text, int window, int vocab) {
  std::vector<int32_t> opening = tokenizer.encode("", true);
  opening.resize(std::min<size_t>(opening.size(), 1));
  Windows windows;
  for (const int32_t token : tokenizer.encode(text, false)) {
    if (token >= vocab) {
      fail("the tokenizer gives token {}, which is outside the model's vocabulary of {}", token, vocab);
    }
    if (windows.empty() || std::ssize(windows.back()) == window) windows.push_back(opening);
    windows.back().push_back(token);
  }
  std::erase_if(windows, [](const std::vector<int32_t>& tokens) { return tokens.size() < 2; });
  if (windows.empty()) fail("the text is too short: it needs at least two tokens");
  return windows;
}

}  // namespace

Windows read_windows(const std::string& file, const std::filesystem::path& folder, const LoadPlan& plan,
                     const Options& options) {
  const std::string text = file.empty() ? std::string(kSampleText) : read_text_file(file);
  const int64_t asked = options.model.memory.context;
  const int64_t window = asked != 0 ? asked : std::min<int64_t>(kWindowTokens, plan.spec->default_context);
  const ChatModel chat(tokenizer_folder(folder, options));
  chat.require_tokenizer();
  try {
    return cut_windows(chat.tokenizer(), text, static_cast<int>(std::max<int64_t>(2, window)), plan.spec->vocab);
  } catch (const Error& error) {
    fail("{}: {}", file.empty() ? "the built-in text" : file, error.what());
  }
}

}  // namespace nibble
