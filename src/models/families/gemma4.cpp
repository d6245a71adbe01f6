#include "base/error.h"
#include "models/drafters/parts.h"

#include <cmath>

namespace nibble {

namespace {

AttentionOptions attention_options(const SpecBuilder& builder, const Config& config, int n) {
  const bool bias = config["attention_bias"].flag_or(false);
  AttentionOptions options{.head_norms = true, .qkv_bias = bias, .output_bias = bias};
  if (n + 1 < builder.layers()) options.layer_type = builder.layer_type((n + 1) % 6 != 0);
  const bool full = options.layer_type == kFullAttention;
  if (full && config["attention_k_eq_v"].flag_or(false)) options.kv_source = KvSource::v_from_k;
  if (full && !config["per_layer_config"]) {
    options.head_dim = config["global_head_dim"].size_or(512);
    if (options.kv_source == KvSource::v_from_k) options.kv_heads = config["num_global_key_value_heads"].size_or(0);
  }
  return options;
}

const AttentionSpec* last_of_type(const StackSpec& stack, const AttentionOptions& options) {
  const AttentionSpec* last = nullptr;
  for (const AttentionSpec* attention : stack.bodies<AttentionSpec>()) {
    if ((attention->math.mask.span == 0) == (options.layer_type == kFullAttention)) last = attention;
  }
  return last;
}

MoeSpec experts_beside(const MlpSpec& mlp, SpecBuilder& builder, const Config& config) {
  const int hidden = builder.spec().decoder.hidden;
  MoeSpec moe =
      builder.moe({"router.proj"}, ModuleClass::linear,
                  {.modules = {"experts", "moe.experts", "moe"}, .width = config["moe_intermediate_size"].size()});
  moe.math.renormalize = true;
  moe.router_norm = builder.weightless_norm();
  moe.router_norm->weight = builder.vector({"router.scale"}, hidden, 1 / std::sqrt(static_cast<float>(hidden)));
  moe.expert_factors = builder.vector({"router.per_expert_scale", "moe.per_expert_scale"}, moe.math.experts);
  moe.experts_norm = builder.norm("pre_feedforward_layernorm_2");
  moe.experts_output_norm = builder.norm("post_feedforward_layernorm_2");
  moe.shared = mlp;
  moe.shared_output_norm = builder.norm("post_feedforward_layernorm_1");
  return moe;
}

LayerInputsSpec layer_inputs(SpecBuilder& builder, const Config& config) {
  const ModelSpec& spec = builder.spec();
  if (config["vocab_size_per_layer_input"].size_or(spec.vocab) != spec.vocab) {
    config["vocab_size_per_layer_input"].refuse("it must equal vocab_size");
  }
  const int width = config["hidden_size_per_layer_input"].size();
  const int64_t all = int64_t{width} * builder.layers();
  LayerInputsSpec inputs{width, builder.matrix("embed_tokens_per_layer", spec.vocab, all, ModuleClass::embedding),
                         builder.matrix("per_layer_model_projection", all, spec.decoder.hidden),
                         builder.norm("per_layer_projection_norm", width)};
  // The projection is scaled by hidden^-0.5 before its norm, which only makes epsilon count for more.
  inputs.norm.epsilon *= static_cast<float>(spec.decoder.hidden);
  return inputs;
}

// An assistant's layers all read the caches of its `target`.
ModelSpec describe_stack(const Config& stored, const StackSpec* target) {
  const Config config = with_defaults(stored, R"({"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
      "max_position_embeddings": 131072, "tie_word_embeddings": true, "sliding_window": 512,
      "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})");
  if (config["use_bidirectional_attention"].json() == "\"all\"") {
    config["use_bidirectional_attention"].refuse("nibble serves only causal models");
  }
  SpecBuilder builder(config);
  StackSpec& decoder = builder.spec().decoder;
  decoder.embedding_scale = std::sqrt(static_cast<float>(decoder.hidden));
  decoder.logit_cap = static_cast<float>(config["final_logit_softcapping"].positive_or(0));
  const bool unified = config["model_type"].text_or("").starts_with("gemma4_unified");
  if (config["hidden_size_per_layer_input"].integer_or(unified ? 0 : 256) != 0) {
    decoder.layer_inputs = layer_inputs(builder, with_defaults(config, R"({"hidden_size_per_layer_input": 256})"));
  }

  const int64_t first_sharing = builder.layers() - config["num_kv_shared_layers"].integer_or(0);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    const bool shares = target != nullptr || n >= first_sharing;
    AttentionOptions options = attention_options(builder, config, n);
    const AttentionSpec* writer = shares ? last_of_type(target != nullptr ? *target : decoder, options) : nullptr;
    if (shares) {
      if (writer == nullptr) config["num_kv_shared_layers"].refuse("then no layer writes the keys that others read");
      options.kv_heads = writer->math.kv_heads;
      options.head_dim = writer->math.head_dim;
      options.kv_source = KvSource::other_layer;
      for (const char* unused : {"self_attn.k_", "self_attn.v_"}) {
        builder.set_aside(unused, "keys and values of layers that read an earlier layer's");
      }
    }
    AttentionSpec attention = builder.attention(options);
    if (shares) {
      attention.cache_layer = writer->cache_layer;
      attention.math.mask = writer->math.mask;
    }
    attention.math.score_scale = 1;
    if (!shares) attention.v_norm = builder.weightless_norm();
    builder.add_block("input_layernorm", attention, "post_attention_layernorm");

    const int64_t widening = shares && config["use_double_wide_mlp"].flag_or(false) ? 2 : 1;
    const MlpSpec mlp = builder.mlp({"mlp"}, config["intermediate_size"].size() * widening);
    const Body body = config["enable_moe_block"].flag_or(false) ? Body(experts_beside(mlp, builder, config)) : mlp;
    builder.add_block("pre_feedforward_layernorm", body, "post_feedforward_layernorm");
    if (decoder.layer_inputs) {
      const int width = decoder.layer_inputs->width;
      const LayerInputSpec input{builder.matrix("per_layer_input_gate", width, decoder.hidden),
                                 builder.matrix("per_layer_projection", decoder.hidden, width), builder.activation()};
      builder.add_block("", input, "post_per_layer_input_norm");
    }
    decoder.layers.back().back().scalar = builder.vector({"layer_scalar"}, 1);
  }
  return builder.finish();
}

}  // namespace

ModelSpec describe_gemma4(const Config& config) { return describe_stack(config, nullptr); }

// Its table of tokens is only its head.
ModelSpec describe_gemma4_assistant(const DrafterSource& source) {
  const StackSpec& target = source.target.decoder;
  if (!source.target.family.starts_with("gemma4")) {
    fail("it is an assistant for Gemma 4, and this is a {} model", source.target.family);
  }
  require_equal("hidden size", source.config["backbone_hidden_size"].size(), target.hidden);
  ModelSpec spec = describe_stack(
      with_defaults(source.config["text_config"].or_else(source.config), R"({"hidden_size_per_layer_input": 0})"),
      &target);
  StackSpec& stack = spec.decoder;
  require_equal("vocabulary", spec.vocab, source.target.vocab);
  if (stack.layer_inputs) fail("nibble runs no assistant that has per-layer inputs");
  spec.matrices[stack.embedding].copies = 0;
  spec.head_may_be_tied = false;
  stack.head = add_matrix(spec, "embed_tokens", spec.vocab, stack.hidden);
  spec.matrices.back().places.front().shape.kind = ModuleClass::embedding;
  spec.unneeded.push_back({"masked_embedding.", "centroids, as every token is scored"});
  spec.unneeded.push_back({"lm_head.", "a copy of the tied head"});
  spec.drafter = {
      .input_projection = add_matrix(spec, "pre_projection", stack.hidden, int64_t{2} * target.hidden, true),
      .output_projection = add_matrix(spec, "post_projection", target.hidden, stack.hidden, true)};
  return spec;
}

}  // namespace nibble
