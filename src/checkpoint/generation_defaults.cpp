#include "checkpoint/generation_defaults.h"

#include <algorithm>

#include "checkpoint/config.h"

namespace nibble {

GenerationDefaults read_generation_defaults(const std::filesystem::path& folder) {
  const Config generation = Config::read(folder / "generation_config.json");
  const Config model = Config::read(folder / "config.json");
  GenerationDefaults defaults;
  for (const Config& source : {generation, model, model["text_config"]}) {
    for (const Config& item : source["eos_token_id"].items()) {
      const int64_t token = item.integer();
      if (token >= 0 && token < Config::kMaxSize && std::ranges::count(defaults.end_tokens, token) == 0) {
        defaults.end_tokens.push_back(static_cast<int32_t>(token));
      }
    }
  }
  const auto number = [&](std::string_view key) -> std::optional<float> {
    if (!generation[key]) return std::nullopt;
    return static_cast<float>(generation[key].number());
  };
  defaults.temperature = number("temperature");
  defaults.top_p = number("top_p");
  defaults.min_p = number("min_p");
  defaults.repetition_penalty = number("repetition_penalty");
  if (generation["top_k"]) defaults.top_k = generation["top_k"].integer() > 0 ? generation["top_k"].size() : 0;
  if (generation["max_new_tokens"]) defaults.max_new_tokens = generation["max_new_tokens"].size();
  return defaults;
}

}  // namespace nibble
