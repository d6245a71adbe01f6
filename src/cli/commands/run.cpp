#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <random>

#include "base/log/log.h"
#include "base/os/text_file.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "cli/chat/answer.h"
#include "cli/chat/repl.h"
#include "cli/commands/commands.h"
#include "cli/running_model.h"
#include "cli/startup.h"

namespace nibble {
namespace {

constexpr size_t kMaxPipedBytes = size_t{64} << 20;
constexpr int kMillisecondsBeforeNotice = 2000;

std::string read_piped_text() {
  if (pollfd input{STDIN_FILENO, POLLIN}; poll(&input, 1, kMillisecondsBeforeNotice) == 0) {
    log_info("waiting for standard input, which joins the prompt. If there is none, add </dev/null");
  }
  std::string bytes;
  for (std::array<char, 1 << 16> piece; std::cin.read(piece.data(), piece.size()).gcount() > 0;) {
    if (bytes.append(piece.data(), std::cin.gcount()).size() > kMaxPipedBytes) {
      fail("standard input holds more than {}", format_bytes(kMaxPipedBytes));
    }
  }
  return std::string(trim_right(replace_all(decode_text(bytes), "\r\n", "\n")));
}

// The piped text comes first, so that a base model continues the prompt.
std::string with_piped_text(const std::string& prompt) {
  // mpirun puts a pipe in the place of even a terminal.
  const std::string piped = isatty(STDIN_FILENO) != 0 || find_mpi_launch() ? "" : read_piped_text();
  return to_valid_utf8(piped + (piped.empty() || prompt.empty() ? "" : "\n\n") + prompt);
}

GenerationRequest read_options(const Options& options, const GenerationDefaults& defaults) {
  const RunOptions& run = options.run;
  GenerationRequest request{.engine = {.sampling = default_sampling(defaults)}};
  if (!run.stop.empty()) request.output.stop_strings = run.stop;
  std::erase(request.output.stop_strings, "");
  const int limit = run.max_tokens > 0 ? run.max_tokens : max_new_tokens_cap(defaults, options.text).value_or(0);
  if (limit > 0) request.default_max_tokens = limit;
  return request;
}

void chat_by_lines(Chat& chat) {
  for (std::string line; std::getline(std::cin, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) chat.ask(decode_text(line));
  }
}

}  // namespace

int run(const Options& options) {
  const std::optional<std::string> prompt =
      options.run.prompt ? std::optional(with_piped_text(*options.run.prompt)) : std::nullopt;
  std::vector<std::string> image_urls(options.run.images.size());
  std::ranges::transform(options.run.images, image_urls.begin(),
                         [&](const std::string& name) { return image_url_for(name, options.text.images.access); });
  const ModelHeaders files = find_model(options);
  const std::filesystem::path& folder = files.folder;
  const LoadPlan plan = plan_or_refuse(folder, options);
  if (!image_urls.empty() && !plan.tower) {
    fail("--image was given, but this model takes text only: {}", plan.why_no_tower);
  }
  GenerationDefaults defaults = generation_defaults(folder, options.text);
  apply_generation_config(options.run.sampling, defaults);
  const ChatModel text(tokenizer_folder(folder, options), options.text.chat);
  text.require_tokenizer();
  if (!text.template_fault().empty()) log_warning("{}", text.template_fault());
  if (!prompt || !options.run.system_prompt.empty() || !image_urls.empty()) text.require_template();
  // It sets the locale, which is safe only before the model's threads start.
  std::optional<LineEditor> editor;
  if (!prompt && isatty(STDIN_FILENO) != 0) editor.emplace(options.run.history ? default_history_file() : "");

  ModelOptions seeded = options.model;
  if (!seeded.seed) seeded.seed = std::random_device()();
  RunningModel model(plan, seeded);
  const ImageInput images = image_input(plan, model.memory(), options);
  const InputProcessor inputs(text, model.generator(), defaults, {}, images);
  GenerationRequest request = read_options(options, defaults);
  if (!plan.adapters.listed.empty()) request.engine.adapter = plan.adapters.listed.front();
  if (!text.has_template()) {
    // A base model continues the text.
    request.prompts = {{.text = prompt}};
    stream_answer(model.generator(), inputs.prepare(request));
    return 0;
  }
  Chat chat(inputs, images, model.generator(), request);
  chat.system_prompt = options.run.system_prompt;
  chat.image_urls = std::move(image_urls);
  if (prompt) {
    chat.ask(*prompt);
  } else if (editor) {
    chat_at_terminal(chat, *editor);
  } else {
    chat_by_lines(chat);
  }
  return 0;
}

}  // namespace nibble
