#include "cli/chat/answer.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <iostream>
#include <mutex>

#include "base/error.h"
#include "cli/chat/interrupt.h"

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
}

// Carries progress from the engine's thread to this one.
class ProgressQueue {
 public:
  void push(Progress progress) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(progress));
    arrived_.notify_one();
  }

  // It gives up soon, as a signal cannot wake it.
  std::optional<Progress> pop() {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, std::chrono::milliseconds(50), [&] { return !queue_.empty(); })) return std::nullopt;
    Progress progress = std::move(queue_.front());
    queue_.pop_front();
    return progress;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Progress> queue_;
};

}  // namespace

Reply stream_answer(Generator& generator, PreparedRequest prepared) {
  OutputProcessor processor(prepared.rules, std::ssize(prepared.prompts.front().tokens));
  const auto queue = std::make_shared<ProgressQueue>();
  const RequestId id = generator.submit(std::move(prepared.requests.front()),
                                        [queue](Progress progress) { queue->push(std::move(progress)); });
  Reply whole;
  while (!whole.end && !Interrupt::came()) {
    std::optional<Progress> progress = queue->pop();
    if (!progress) continue;
    if (progress->finish == Finish::error) throw Error(progress->error);
    processor.add(std::move(*progress));
    const Reply more = processor.take().reply;
    const bool leaves_reasoning = !whole.events.empty() && whole.events.back().kind == ReplyEvent::Kind::reasoning &&
                                  !more.events.empty() && more.events.front().kind != ReplyEvent::Kind::reasoning;
    if (leaves_reasoning) print(std::cerr, "\n\n");
    print(more);
    whole += more;
  }
  generator.cancel(id);  // the engine knows of neither Ctrl-C nor stop strings
  print(std::cout, "\n");
  return whole;
}

void tell(std::string_view notice) { print(std::cerr, fmt::format("{}\n", notice)); }

}  // namespace nibble
