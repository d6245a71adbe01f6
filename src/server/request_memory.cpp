#include "server/request_memory.h"

namespace nibble {
namespace {

// The document, the conversation, the template's variables as text and as Rust's values, and buffers that double.
constexpr size_t kBytesPerCharacter = 12;
constexpr size_t kDocumentBytesPerCharacter = 2;
constexpr size_t kBytesPerValue = 160;
constexpr size_t kCopiesWhilePreparing = 8;  // of which a job keeps one at most: its tools, or a text to echo

constexpr size_t kBytesPerChoice = size_t{4} << 10;
constexpr size_t kBytesPerToken = 16;

size_t memory_per_score(int alternatives) { return 2 * sizeof(ScoredToken) + alternatives * sizeof(Candidate); }

// Searching leaps over an image's base64.
size_t count(std::string_view text, char letter) {
  size_t found = 0;
  for (size_t at = 0; (at = text.find(letter, at)) != std::string_view::npos; ++at) ++found;
  return found;
}

}  // namespace

size_t memory_to_prepare(std::string_view body) {
  // Inside strings too, since some hold JSON that is parsed later.
  const size_t values = count(body, ',') + count(body, '"') + 3 * (count(body, '[') + count(body, '{'));
  return body.size() * kBytesPerCharacter + values * kBytesPerValue;
}

size_t memory_to_wait(size_t body_bytes, size_t memory_to_prepare) {
  return memory_to_prepare - body_bytes * (kBytesPerCharacter - kDocumentBytesPerCharacter);
}

size_t memory_to_run(const PreparedRequest& prepared, const TaskRules& task, size_t memory_to_prepare) {
  size_t per_choice = kBytesPerChoice + task.width * sizeof(float);
  for (const std::string& stop : prepared.rules.options.stop_strings) per_choice += stop.size();
  size_t bytes = memory_to_prepare / kCopiesWhilePreparing;
  for (const Request& request : prepared.requests) {
    const size_t per_token = request.prompt_logprobs ? memory_per_score(*request.prompt_logprobs) : kBytesPerToken;
    bytes += request.choices * (per_choice + request.prompt.size() * per_token) +
             request.sampling.logit_bias.size() * sizeof(Candidate) + request.stop_tokens.size() * sizeof(int32_t);
    for (const PromptImage& one : request.images) bytes += one.image->pixels.size();
  }
  return bytes;
}

size_t memory_per_token(const PreparedRequest& prepared) {
  if (!prepared.rules.options.keep_tokens) return kBytesPerToken;
  return kBytesPerToken + memory_per_score(prepared.requests.front().logprobs.value_or(0));
}

}  // namespace nibble
