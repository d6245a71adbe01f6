#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <iostream>
#include <mutex>
#include <random>

#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/startup.h"
#include "text/reply/detokenizer.h"

namespace nibble {
namespace {

// A model's words may hold escapes, which a terminal would obey.
void print(std::ostream& stream, std::string_view text) {
  static const bool kOnTerminal = isatty(STDOUT_FILENO) != 0;
  for (const char character : text) {
    const bool control = static_cast<unsigned char>(character) < 0x20 && character != '\n' && character != '\t';
    if (!kOnTerminal || !control) stream << character;
  }
  stream.flush();
}

// Reasoning goes to standard error, so that a pipe gets only the answer.
void print(const Reply& reply) {
  print(std::cerr, reply.reasoning);
  print(std::cout, reply.content);
  for (const ToolCall& call : reply.calls) print(std::cout, fmt::format("{}({})\n", call.name, call.arguments));
}

class Speaker {
 public:
  Speaker(Generator& generator, const GenerationDefaults& defaults, std::vector<int32_t> end_tokens,
          const RunOptions& options)
      : generator_(generator), max_tokens_(options.max_tokens) {
    request_.stop_tokens = std::move(end_tokens);
    request_.sampling = {.temperature = options.temperature.value_or(defaults.temperature.value_or(1)),
                         .top_p = defaults.top_p.value_or(1),
                         .top_k = defaults.top_k.value_or(0),
                         .min_p = defaults.min_p.value_or(0),
                         .repetition_penalty = defaults.repetition_penalty.value_or(1)};
  }

  // Calls `hear` with each token but one that ends the answer.
  void answer(std::vector<int32_t> prompt, FunctionRef<void(int32_t)> hear) {
    Request request = request_;
    const int room = std::max(1, generator_.max_context() - static_cast<int>(prompt.size()));
    request.max_tokens = max_tokens_ == 0 ? room : std::min(max_tokens_, room);
    request.prompt = std::move(prompt);
    generator_.submit(std::move(request), [inbox = inbox_](Progress progress) {
      const std::scoped_lock lock(inbox->mutex);
      inbox->news.push_back(std::move(progress));
      inbox->arrived.notify_one();
    });
    for (Progress progress; !progress.finish;) {
      progress = next();
      if (progress.finish == Finish::error) throw Error(progress.error);
      if (progress.token && progress.finish != Finish::stop_token) hear(progress.token->token);
    }
  }

 private:
  struct Inbox {
    std::mutex mutex;
    std::condition_variable arrived;
    std::deque<Progress> news;
  };

  Progress next() {
    std::unique_lock lock(inbox_->mutex);
    inbox_->arrived.wait(lock, [&] { return !inbox_->news.empty(); });
    Progress progress = std::move(inbox_->news.front());
    inbox_->news.pop_front();
    return progress;
  }

  Generator& generator_;
  int max_tokens_;
  Request request_;
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
};

void take_turn(Speaker& speaker, Chat& chat, const std::string& question) {
  speaker.answer(chat.ask(question), [&](int32_t token) { print(chat.hear(token)); });
  print(chat.finish());
  print(std::cout, "\n");
}

// A base model has no template, and continues the text.
void continue_text(Speaker& speaker, const Tokenizer& tokenizer, const std::string& text) {
  Detokenizer detokenizer(tokenizer);
  speaker.answer(tokenizer.encode(text, true), [&](int32_t token) { print(std::cout, detokenizer.push(token)); });
  print(std::cout, detokenizer.finish() + "\n");
}

}  // namespace

int run(const Options& options) {
  const ModelHeaders files = find_model(options);
  const std::filesystem::path& folder = files.folder;
  const LoadPlan plan = plan_or_refuse(folder, options.model);
  const GenerationDefaults defaults = generation_defaults(folder, options.text);
  const ChatModel text(tokenizer_folder(folder, options), options.text.chat);
  text.require_tokenizer();
  if (!text.template_fault().empty()) log_warning("{}", text.template_fault());
  std::optional<Chat> chat;
  if (text.has_template() || !options.run.prompt) chat.emplace(text);

  ModelOptions seeded = options.model;
  if (!seeded.seed) seeded.seed = std::random_device()();
  RunningModel model(plan, seeded);
  RunOptions answers = options.run;
  if (answers.max_tokens == 0) answers.max_tokens = max_new_tokens_cap(defaults, options.text).value_or(0);
  Speaker speaker(model.generator(), defaults, text.end_tokens(defaults.end_tokens), answers);
  if (!chat) {
    continue_text(speaker, text.tokenizer(), *options.run.prompt);
  } else if (options.run.prompt) {
    take_turn(speaker, *chat, *options.run.prompt);
  } else {
    const bool interactive = isatty(STDIN_FILENO) != 0;
    if (interactive) std::cerr << "Ctrl-D ends the chat.\n";
    for (std::string line; std::cerr << (interactive ? "> " : ""), std::getline(std::cin, line);) {
      if (line.ends_with('\r')) line.pop_back();
      try {
        if (!line.empty()) take_turn(speaker, *chat, line);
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
