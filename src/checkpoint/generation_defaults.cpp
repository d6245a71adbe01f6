#include "checkpoint/generation_defaults.h"

#include <algorithm>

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
  apply_generation_config(generation, defaults);
  return defaults;
}

void apply_generation_config(const Config& generation, GenerationDefaults& defaults) {
  const auto take = [&](std::string_view key, std::optional<float>& setting) {
    if (generation[key]) setting = static_cast<float>(generation[key].number());
  };
  take("temperature", defaults.temperature);
  take("top_p", defaults.top_p);
  take("min_p", defaults.min_p);
  take("repetition_penalty", defaults.repetition_penalty);
  if (generation["top_k"]) defaults.top_k = generation["top_k"].integer() > 0 ? generation["top_k"].size() : 0;
  if (generation["max_new_tokens"]) defaults.max_new_tokens = generation["max_new_tokens"].size();
}

}  // namespace nibble
