#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <iostream>
#include <mutex>
#include <random>

#include "base/log/log.h"
#include "cli/commands/commands.h"
#include "cli/startup.h"
#include "text/input_processor.h"

namespace nibble {
namespace {

std::string printable_lines(std::string_view text) {
  std::string shown;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of("\n\t\r", start), text.size());
    shown += printable(text.substr(start, end - start), text.size());
    if (end < text.size() && text[end] != '\r') shown += text[end];
    start = end + 1;
  }
  return shown;
}

// A model's words may hold escape codes, which a terminal would obey. Only an answer that is piped keeps them.
void print(std::ostream& stream, std::string_view text) {
  static const bool kAnswerIsPiped = isatty(STDOUT_FILENO) == 0;
  stream << (kAnswerIsPiped && &stream == &std::cout ? std::string(text) : printable_lines(text)) << std::flush;
}

// Reasoning goes to standard error, so that a pipe gets only the answer.
void print(const Reply& reply) {
  for (const auto& [kind, text] : reply.events) {
    print(kind == ReplyEvent::Kind::reasoning ? std::cerr : std::cout, text);
  }
  if (reply.end) print(std::cout, "\n");
}

// Carries progress from the engine's thread to this one.
class ProgressQueue {
 public:
  void push(Progress progress) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(progress));
    arrived_.notify_one();
  }

  Progress pop() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return !queue_.empty(); });
    Progress progress = std::move(queue_.front());
    queue_.pop_front();
    return progress;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Progress> queue_;
};

// Prints the reply as it comes, and gives all of it.
Reply generate(Generator& generator, PreparedRequest prepared) {
  OutputProcessor processor(prepared.rules, std::ssize(prepared.prompts.front().tokens));
  const auto queue = std::make_shared<ProgressQueue>();
  generator.submit(std::move(prepared.requests.front()),
                   [queue](Progress progress) { queue->push(std::move(progress)); });
  Reply whole;
  while (!whole.end) {
    Progress progress = queue->pop();
    if (progress.finish == Finish::error) throw Error(progress.error);
    processor.add(std::move(progress));
    const Reply more = processor.take().reply;
    print(more);
    whole += more;
  }
  return whole;
}

GenerationRequest read_options(const Options& options, const GenerationDefaults& defaults) {
  GenerationRequest request{.engine = {.sampling = default_sampling(defaults)}};
  if (options.run.temperature) request.engine.sampling.temperature = *options.run.temperature;
  const int limit =
      options.run.max_tokens > 0 ? options.run.max_tokens : max_new_tokens_cap(defaults, options.text).value_or(0);
  if (limit > 0) request.default_max_tokens = limit;
  return request;
}

}  // namespace

int run(const Options& options) {
  const ModelHeaders files = find_model(options);
  const std::filesystem::path& folder = files.folder;
  const LoadPlan plan = plan_or_refuse(folder, options);
  const GenerationDefaults defaults = generation_defaults(folder, options.text);
  const ChatModel text(tokenizer_folder(folder, options), options.text.chat);
  text.require_tokenizer();
  if (!text.template_fault().empty()) log_warning("{}", text.template_fault());
  if (!options.run.prompt) text.require_template();

  ModelOptions seeded = options.model;
  if (!seeded.seed) seeded.seed = std::random_device()();
  RunningModel model(plan, seeded);
  const InputProcessor inputs(text, model.generator(), defaults);
  GenerationRequest request = read_options(options, defaults);
  if (text.has_template()) request.conversation.emplace();
  const auto take_turn = [&](const std::string& question) {
    request.conversation->add_user_turn(question);
    request.conversation->add_assistant_turn(generate(model.generator(), inputs.prepare(request)));
  };
  if (!request.conversation) {
    // A base model has no template, and continues the text.
    request.prompts = {{.text = options.run.prompt}};
    generate(model.generator(), inputs.prepare(request));
  } else if (options.run.prompt) {
    take_turn(*options.run.prompt);
  } else {
    const bool interactive = isatty(STDIN_FILENO) != 0;
    if (interactive) std::cerr << "Ctrl-D ends the chat.\n";
    for (std::string line; std::cerr << (interactive ? "> " : ""), std::getline(std::cin, line);) {
      if (line.ends_with('\r')) line.pop_back();
      try {
        if (!line.empty()) take_turn(line);
      } catch (const Error& error) {
        // One question that is too long should not cost a person the conversation.
        if (!interactive || !model.generator().healthy()) throw;
        log_error("{}", error.what());
      }
    }
  }
  return 0;
}

}  // namespace nibble
