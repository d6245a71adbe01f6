#include "cli/chat/chat.h"

#include <algorithm>
#include <utility>

#include "base/utf8.h"
#include "checkpoint/hub/settings.h"
#include "cli/chat/answer.h"
#include "text/request_error.h"

namespace nibble {
namespace {

constexpr int kMaxReservedTokens = 1024;

}  // namespace

std::string image_url_for(const std::string& name, MediaAccess access) {
  access.ca_file = hub::trusted_certificates();
  try {
    return data_url_of(name, std::move(access));
  } catch (const Error& error) {
    fail("the image {} cannot be used: {}", printable(name), error.what());
  }
}

void Chat::add_image(const std::string& name) {
  if (!images_.processor) fail("This model takes text only: {}", images_.why_not);
  image_urls.push_back(image_url_for(name, images_.processor->options().access));
}

void Chat::clear() {
  turns_ = {};
  image_urls.clear();
}

void Chat::ask(std::string_view question) {
  Conversation turns = turns_;
  turns.add_user_turn(question);
  if (!image_urls.empty()) {
    Json parts;
    for (std::string& url : std::exchange(image_urls, {})) {
      parts.push_back({{"type", "input_image"}, {"image_url", std::move(url)}});
    }
    Json& content = turns.messages.back()["content"];
    parts.push_back({{"type", "text"}, {"text", std::move(content)}});
    content = std::move(parts);
  }
  PreparedRequest prepared = make_room(turns);
  const int context = generator_.max_context();
  if (const size_t dropped = (turns_.messages.size() + 1 - turns.messages.size()) / 2; dropped > 0) {
    tell(fmt::format("The context of {} tokens is full, so the oldest {} dropped.", context,
                     dropped == 1 ? "turn is" : fmt::format("{} turns are", dropped)));
  }
  const Request& request = prepared.requests.front();
  const bool may_fill_context = std::ssize(request.prompt) + request.max_tokens == context;
  const Reply reply = stream_answer(generator_, std::move(prepared));
  if (may_fill_context && reply.end && reply.end->reason == FinishReason::length) {
    tell(fmt::format("The answer ends here, because it filled the context of {} tokens.", context));
  }
  if (!reply.end && reply.joined(ReplyEvent::Kind::content).empty()) return;
  turns.add_assistant_turn(reply);
  turns_ = std::move(turns);
}

PreparedRequest Chat::prepare(const Conversation& turns) const {
  GenerationRequest request = settings_;
  Json& messages = request.conversation.emplace(turns).messages;
  if (!system_prompt.empty()) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", to_valid_utf8(system_prompt)}});
  }
  return inputs_.prepare(std::move(request));
}

// Drops the oldest turns until an answer of a useful length will fit.
PreparedRequest Chat::make_room(Conversation& turns) const {
  const int wanted = std::min({settings_.default_max_tokens, generator_.max_context() / 4, kMaxReservedTokens});
  for (Json& messages = turns.messages; messages.size() > 1; messages.erase(messages.begin(), messages.begin() + 2)) {
    try {
      PreparedRequest prepared = prepare(turns);
      if (prepared.requests.front().max_tokens >= wanted) return prepared;
    } catch (const ContextOverflow&) {  // NOLINT(bugprone-empty-catch): with fewer turns it may fit
    }
  }
  return prepare(turns);
}

}  // namespace nibble
