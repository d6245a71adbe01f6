#include "checkpoint/generation_defaults.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace nibble {
namespace {

struct UnappliedKey {
  std::string_view key;
  std::optional<double> idle;  // the value that does nothing, if there is one besides null, false and []
};

// The keys that are in neither this list nor apply_generation_config() tune beam search, caches, drafting or what
// generate() returns, and leave the tokens as they are. Older releases wrote max_length 20 unasked.
constexpr auto kUnappliedKeys = std::to_array<UnappliedKey>({
    {"num_beams", 1},
    {"num_return_sequences", 1},
    {"max_length", 20},
    {"min_length", 0},
    {"max_time", {}},
    {"typical_p", 1},
    {"top_h", {}},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"exponential_decay_length_penalty", {}},
    {"forced_bos_token_id", {}},
    {"forced_eos_token_id", {}},
    {"force_words_ids", {}},
    {"constraints", {}},
    {"guidance_scale", 1},
    {"penalty_alpha", 0},
    {"dola_layers", {}},
    {"token_healing", {}},
    {"watermarking_config", {}},
});

void note_unapplied(const Config& generation, GenerationDefaults& defaults) {
  for (const auto& [key, idle] : kUnappliedKeys) {
    const Config value = generation[key];
    if (value || value.is_null()) defaults.unapplied.erase(std::string(key));
    if (value.items().empty() || value.json() == "false" || (value.is_number() && value.number() == idle)) continue;
    defaults.unapplied[std::string(key)] = fmt::format("{} is {}, which is not applied", value.where(), value.json());
  }
}

bool is_token(int64_t id) { return id >= 0 && id < Config::kMaxSize; }

// Some checkpoints write -1 for none.
std::vector<int32_t> read_tokens(const Config& list) {
  std::vector<int32_t> tokens;
  for (const Config& item : list.items()) {
    if (is_token(item.integer())) tokens.push_back(static_cast<int32_t>(item.integer()));
  }
  return tokens;
}

// [[[token, ...], bias], ...], or an object whose keys are Python's tuples.
void read_sequence_bias(const Config& list, GenerationDefaults& defaults) {
  defaults.token_biases.clear();
  defaults.unapplied.erase("sequence_bias");
  for (const Config& entry : list.items()) {
    const std::vector<Config> parts = entry.items();
    if (const auto tokens = parts.size() == 2 ? read_tokens(parts[0]) : std::vector<int32_t>(); tokens.size() == 1) {
      defaults.token_biases.emplace_back(tokens[0], static_cast<float>(parts[1].number()));
    } else {
      defaults.unapplied["sequence_bias"] =
          fmt::format("{} is {}, which is not applied: only a single token can be biased", entry.where(), entry.json());
    }
  }
}

void read_token_rules(const Config& generation, GenerationDefaults& defaults) {
  const auto take = [&](std::string_view key, std::vector<int32_t>& tokens) {
    if (generation[key] || generation[key].is_null()) tokens = read_tokens(generation[key]);
  };
  take("suppress_tokens", defaults.suppress_tokens);
  take("begin_suppress_tokens", defaults.begin_suppress_tokens);
  if (auto ends = read_tokens(generation["eos_token_id"]); !ends.empty()) defaults.end_tokens = std::move(ends);
  if (const Config words = generation["bad_words_ids"]; words || words.is_null()) {
    defaults.bad_words.clear();
    for (const Config& word : words.items()) defaults.bad_words.push_back(read_tokens(word));
  }
  if (const Config biases = generation["sequence_bias"]; biases || biases.is_null()) {
    read_sequence_bias(biases, defaults);
  }
}

}  // namespace

GenerationDefaults read_generation_defaults(const std::filesystem::path& folder) {
  const Config generation = Config::read(folder / "generation_config.json");
  const Config model = Config::read(folder / "config.json");
  GenerationDefaults defaults;
  for (const Config& source : {model["text_config"], model}) {
    if (!generation) apply_generation_config(source, defaults);
    // A generation config that names no end would leave the model none.
    if (auto ends = read_tokens(source["eos_token_id"]); !ends.empty()) defaults.end_tokens = std::move(ends);
  }
  // Older releases wrote do_sample false into every config.json, so there it says nothing of the model.
  defaults.greedy = false;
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
  take("presence_penalty", defaults.presence_penalty);
  take("frequency_penalty", defaults.frequency_penalty);
  take("repetition_penalty", defaults.repetition_penalty);
  if (generation["do_sample"] || generation["temperature"]) defaults.greedy = !generation["do_sample"].flag_or(true);
  const auto count = [&](std::string_view key) { return generation[key].integer() > 0 ? generation[key].size() : 0; };
  if (generation["top_k"]) defaults.top_k = count("top_k");
  if (generation["min_new_tokens"]) defaults.min_new_tokens = count("min_new_tokens");
  if (generation["max_new_tokens"]) defaults.max_new_tokens = generation["max_new_tokens"].size();
  defaults.skip_special_tokens = generation["skip_special_tokens"].flag_or(defaults.skip_special_tokens);
  if (const Config stops = generation["stop_strings"]; stops || stops.is_null()) {
    defaults.stop_strings.clear();
    for (const Config& stop : stops.items()) defaults.stop_strings.push_back(stop.text());
    std::erase(defaults.stop_strings, "");
  }
  read_token_rules(generation, defaults);
  note_unapplied(generation, defaults);
}

}  // namespace nibble
