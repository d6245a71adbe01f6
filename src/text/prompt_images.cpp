#include "text/prompt_images.h"

#include <algorithm>

#include "base/requests/cancellation.h"
#include "base/requests/slow_work.h"
#include "text/request_error.h"

namespace nibble {
namespace {

struct ImagePart {
  Json* part = nullptr;
  std::string place;  // for errors
  bool of_user = false;
};

std::vector<ImagePart> find_parts(Json& messages) {
  std::vector<ImagePart> found;
  for (size_t index = 0; messages.is_array() && index < messages.size(); ++index) {
    Json& message = messages[index];
    if (!message.contains("content") || !message["content"].is_array()) continue;
    for (size_t at = 0; at < message["content"].size(); ++at) {
      Json& part = message["content"][at];
      if (!is_image_part(part)) continue;
      // Another API's conversation has been restated, so its client would not know these numbers.
      const bool restated = part["type"] == "input_image";
      found.push_back({&part, restated ? "" : fmt::format(" (messages[{}].content[{}])", index, at),
                       message.value("role", Json()) == "user"});
    }
  }
  return found;
}

std::string_view url_of(const Json& part) {
  for (const char* key : {"image_url", "url", "image"}) {
    if (!part.contains(key)) continue;
    const Json& url = part[key].contains("url") ? part[key]["url"] : part[key];
    if (url.is_string()) return url.get_ref<const std::string&>();
  }
  fail("it has no URL in 'image_url'");
}

}  // namespace

bool is_image_part(const Json& part) {
  if (!part.contains("type")) return part.contains("image_url");  // as vLLM takes it
  return part["type"] == "image_url" || part["type"] == "input_image" || part["type"] == "image";
}

PromptImages::PromptImages(GenerationRequest& request, const ImageInput& input, int context)
    : field_(request.prompt_field) {
  if (!request.conversation) return;
  const std::vector<ImagePart> parts = find_parts(request.conversation->messages);
  if (parts.empty()) return;
  if (!input.processor) refuse(field_, "the request has an image, but this model takes text only: {}", input.why_not);
  if (const int most = input.processor->options().max_images; std::ssize(parts) > most) {
    refuse(field_, "the conversation has {} images, and --limit-mm-per-prompt allows {}", parts.size(), most);
  }
  if (request.truncate_to) refuse("truncate_prompt_tokens", "a prompt with images cannot be truncated");
  if (request.engine.prompt_logprobs) refuse("prompt_logprobs", "a prompt with images has no log-probabilities");
  NoSlowWork::throw_if_active();  // a short URL can name a file that takes long to fetch or decode
  rules_ = &input.processor->rules();
  int64_t tokens = 0;
  for (const auto& [part, place, of_user] : parts) {
    CancellationScope::throw_if_cancelled();
    try {
      images_.push_back(input.processor->process(url_of(*part), request.engine.cache_salt));
    } catch (const Error& error) {
      refuse(field_, "image {}{} cannot be used: {}", images_.size() + 1, place, error.what());
    }
    memory_.resize(memory_.bytes() + images_.back()->bytes());
    for (const Image& tile : images_.back()->tiles) tokens += tile.tokens();
    if (tokens > context) {
      throw ContextOverflow(
          fmt::format("This model's maximum context length is {} tokens. However, the images take at least {}.",
                      context, tokens),
          field_);
    }
    // Templates show images only in a user's turn. One that takes only strings gets the text too.
    *part = {{"type", of_user ? "image" : "text"}, {"text", rules_->placeholder}};
  }
}

std::string PromptImages::expand(std::string text) const {
  if (images_.empty()) return text;
  const std::string& placeholder = rules_->placeholder;
  std::string expanded;
  size_t count = 0;
  size_t done = 0;
  for (size_t at = 0; (at = text.find(placeholder, done)) != std::string::npos; done = at + placeholder.size()) {
    expanded.append(text, done, at - done);
    if (count++ < images_.size()) expanded += images_[count - 1]->text;
  }
  if (count != images_.size()) {
    refuse(field_, "the conversation has {}, but its prompt has {} of {}. {}", counted(std::ssize(images_), "image"),
           count, placeholder,
           count > images_.size() ? "A message's text must not hold that" : "The chat template leaves images out");
  }
  return expanded.append(text, done);
}

std::vector<PromptImage> PromptImages::locate(std::span<const int32_t> tokens, const Tokenizer& tokenizer) const {
  if (images_.empty()) return {};
  const std::optional<int32_t> id = tokenizer.find_added(rules_->token);
  if (!id) refuse(field_, "the model's tokenizer has no token {}, so it can take no images", rules_->token);
  std::vector<PromptImage> located;
  auto next = tokens.begin();
  bool fits = true;
  for (const std::shared_ptr<const ProcessedImage>& image : images_) {
    for (const Image& tile : image->tiles) {
      const auto first = std::find(next, tokens.end(), *id);
      next = std::find_if(first, tokens.end(), [&](int32_t token) { return token != *id; });
      fits = fits && next - first == tile.tokens();
      located.push_back({static_cast<int>(first - tokens.begin()), {image, &tile}});
    }
  }
  if (!fits || std::find(next, tokens.end(), *id) != tokens.end()) {
    refuse(field_, "in a conversation with images, a message's text must not hold {}", rules_->token);
  }
  return located;
}

}  // namespace nibble
