#include "checkpoint/lora_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

namespace nibble {
namespace {

using namespace std::string_view_literals;

constexpr int kUsualRank = 8;  // and PEFT's default alpha
constexpr std::string_view kMergeAdvice = "Merge the adapter into its base, and quantize the result";

constexpr std::array kLackedKeys = {"lora_bias"sv, "modules_to_save"sv, "trainable_token_indices"sv,
                                    "layer_replication"sv, "alora_invocation_tokens"sv};
// The last four only tune an initialization, which init_lora_weights names.
constexpr std::array kPlainKeys = {"use_rslora"sv, "runtime_config"sv, "loftq_config"sv,
                                   "eva_config"sv, "corda_config"sv,   "lora_ga_config"sv};
constexpr std::array kPlainInitializations = {"gaussian"sv, "eva"sv, "orthogonal"sv};

// PEFT turns each variant of LoRA on by a key of one of these forms, so those yet to come are refused too.
bool is_variant(std::string_view key) {
  if (std::ranges::count(kPlainKeys, key) != 0) return false;
  return key.starts_with("use_") || key.ends_with("_config") || std::ranges::count(kLackedKeys, key) != 0;
}

bool is_set(const Config& value) {
  const std::string text = value ? value.json() : "false";
  return text != "false" && text != "[]" && text != "{}";
}

void refuse_variant(const std::string& key, const Config& value) {
  if (key == "use_dora" && is_set(value)) value.refuse(fmt::format("nibble does not implement DoRA. {}", kMergeAdvice));
  if (key == "bias" ? value.text_or("none") != "none" : is_variant(key) && is_set(value)) {
    value.refuse(fmt::format("nibble implements only plain LoRA and rsLoRA. {}", kMergeAdvice));
  }
  if (key == "init_lora_weights" && value.is_text() &&
      std::ranges::count(kPlainInitializations, value.lowercase_or("")) == 0) {
    value.refuse("such an adapter needs a base that was altered for it. Have PEFT save it as plain LoRA");
  }
}

Pattern module_pattern(const std::string& key) { return Pattern(fmt::format(R"((.*\.)?({})$)", key)); }

template <class Value>
Value first_match(const std::vector<std::pair<Pattern, Value>>& patterns, std::string_view name, Value otherwise) {
  const auto found = std::ranges::find_if(patterns, [&](const auto& entry) { return entry.first.matches(name); });
  return found == patterns.end() ? otherwise : found->second;
}

}  // namespace

LoraConfig::LoraConfig(const Config& config, Findings& findings) {
  if (config["peft_type"].lowercase_or("lora") != "lora") config["peft_type"].refuse("nibble implements only LORA");
  for (const auto& member : config.members()) {
    findings.attempt([&] { refuse_variant(member.first, member.second); });
  }
  rank_ = config["r"].size_or(kUsualRank);
  alpha_ = config["lora_alpha"].number_or(kUsualRank);
  rslora_ = config["use_rslora"].flag_or(false);
  for (const auto& [key, value] : config["rank_pattern"].members()) {
    ranks_.emplace_back(module_pattern(key), value.size());
  }
  for (const auto& [key, value] : config["alpha_pattern"].members()) {
    alphas_.emplace_back(module_pattern(key), value.number());
  }
  for (const Config& name : config["target_parameters"].items()) parameters_.push_back(name.text());

  constexpr long kFirstToTellOrders = 19;
  const std::string version = config["peft_version"].text_or("0.0");
  assumes_inputs_first_ = version.starts_with("0.") && std::strtol(&version[2], nullptr, 10) < kFirstToTellOrders;
}

int LoraConfig::rank(std::string_view name) const { return first_match(ranks_, name, rank_); }

float LoraConfig::scale(std::string_view name) const {
  const double own_rank = rank(name);
  return static_cast<float>(first_match(alphas_, name, alpha_) / (rslora_ ? std::sqrt(own_rank) : own_rank));
}

bool LoraConfig::targets_parameter(std::string_view name) const {
  return std::ranges::any_of(parameters_,
                             [&](const std::string& target) { return name == target || name.ends_with('.' + target); });
}

}  // namespace nibble
