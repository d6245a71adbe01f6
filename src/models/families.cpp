#include "models/families.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "checkpoint/text_config.h"

namespace nibble {

// These are in families/. Each takes the text model's own part of the config.
ModelSpec describe_bert(const Config& config);
ModelSpec describe_deepseek_v3(const Config& config);
ModelSpec describe_gemma2(const Config& config);
ModelSpec describe_gemma3(const Config& config);
ModelSpec describe_gemma4(const Config& config);
ModelSpec describe_glm4(const Config& config);
ModelSpec describe_glm4_moe(const Config& config);
ModelSpec describe_glm4_moe_lite(const Config& config);
ModelSpec describe_gpt_oss(const Config& config);
ModelSpec describe_granite(const Config& config);
ModelSpec describe_granitemoehybrid(const Config& config);
ModelSpec describe_laguna(const Config& config);
ModelSpec describe_llama(const Config& config);
ModelSpec describe_llama4(const Config& config);
ModelSpec describe_minimax_m2(const Config& config);
ModelSpec describe_ministral3(const Config& config);
ModelSpec describe_mistral(const Config& config);
ModelSpec describe_mixtral(const Config& config);
ModelSpec describe_muse_glimmer(const Config& config);
ModelSpec describe_nemotron_h(const Config& config);
ModelSpec describe_olmo2(const Config& config);
ModelSpec describe_olmo3(const Config& config);
ModelSpec describe_phi3(const Config& config);
ModelSpec describe_qwen2(const Config& config);
ModelSpec describe_qwen3(const Config& config);
ModelSpec describe_qwen3_5(const Config& config);
ModelSpec describe_qwen3_5_moe(const Config& config);
ModelSpec describe_qwen3_moe(const Config& config);
ModelSpec describe_qwen3_next(const Config& config);
ModelSpec describe_roberta(const Config& config);
ModelSpec describe_seed_oss(const Config& config);
ModelSpec describe_smollm3(const Config& config);

namespace {

struct Family {
  std::string_view model_type;
  ModelSpec (*describe)(const Config&);
};

constexpr std::array kFamilies = {
    Family{"bert", describe_bert},
    Family{"camembert", describe_roberta},
    Family{"deepseek_v3", describe_deepseek_v3},
    Family{"gemma2", describe_gemma2},
    Family{"gemma3", describe_gemma3},
    Family{"gemma4", describe_gemma4},
    Family{"gemma4_unified", describe_gemma4},
    Family{"glm4", describe_glm4},
    Family{"glm4_moe", describe_glm4_moe},
    Family{"glm4_moe_lite", describe_glm4_moe_lite},
    Family{"gpt_oss", describe_gpt_oss},
    Family{"granite", describe_granite},
    Family{"granitemoehybrid", describe_granitemoehybrid},
    Family{"kimi_k2", describe_deepseek_v3},
    Family{"laguna", describe_laguna},
    Family{"llama", describe_llama},
    Family{"llama4", describe_llama4},
    Family{"minimax_m2", describe_minimax_m2},
    Family{"ministral3", describe_ministral3},
    Family{"mistral", describe_mistral},
    Family{"mixtral", describe_mixtral},
    Family{"muse_glimmer", describe_muse_glimmer},
    Family{"nemotron_h", describe_nemotron_h},
    Family{"olmo2", describe_olmo2},
    Family{"olmo3", describe_olmo3},
    Family{"phi3", describe_phi3},
    Family{"qwen2", describe_qwen2},
    Family{"qwen3", describe_qwen3},
    Family{"qwen3_5", describe_qwen3_5},
    Family{"qwen3_5_moe", describe_qwen3_5_moe},
    Family{"qwen3_moe", describe_qwen3_moe},
    Family{"qwen3_next", describe_qwen3_next},
    Family{"roberta", describe_roberta},
    Family{"seed_oss", describe_seed_oss},
    Family{"smollm3", describe_smollm3},
    Family{"xlm-roberta", describe_roberta},
};

}  // namespace

Config with_defaults(const Config& config, std::string_view json) {
  return config.filled_from(Config::parse(json, "the family's defaults"));
}

ModelSpec describe_model(const Config& model) {
  const Config inner = model[text_config_key(model)];
  const Config text = inner.or_else(model);
  const Config type = text["model_type"].or_else(model["model_type"]);
  std::string name = type.text();
  if (name.ends_with("_text")) name.resize(name.size() - 5);
  // One export of it calls itself a Mixtral.
  for (const Config& architecture : model["architectures"].items()) {
    if (architecture.json() == "\"MiniMaxM2ForCausalLM\"") name = "minimax_m2";
  }
  const auto* family = std::ranges::find(kFamilies, name, &Family::model_type);
  if (family == kFamilies.end()) {
    std::vector<std::string_view> names;
    names.reserve(kFamilies.size());
    for (const Family& known : kFamilies) names.push_back(known.model_type);
    const std::string wrapper = inner["model_type"] ? fmt::format(" (inside {})", model["model_type"].json()) : "";
    type.refuse(fmt::format("nibble does not serve that family{}. It serves {}", wrapper, fmt::join(names, ", ")));
  }
  ModelSpec spec = family->describe(text);
  spec.family = name;
  if (inner) spec.wrapper = model["model_type"].text_or("multimodal");
  spec.head_may_be_tied = spec.head_may_be_tied || model["tie_word_embeddings"].flag_or(false);
  spec.trained_in_bf16 =
      text.any_of({"dtype", "torch_dtype"}).or_else(model.any_of({"dtype", "torch_dtype"})).text_or("") == "bfloat16";
  return spec;
}

}  // namespace nibble
