#include <fmt/format.h>

#include "models/families.h"
#include "models/head.h"
#include "models/spec_builder.h"

namespace nibble {
namespace {

class EncoderBuilder : public SpecBuilder {
 public:
  explicit EncoderBuilder(const Config& config)
      : SpecBuilder(config, "encoder.layer."), epsilon_(static_cast<float>(config["layer_norm_eps"].positive())) {}

  MatrixId table(std::string_view name, int64_t rows) {
    return matrix(fmt::format("embeddings.{}_embeddings", name), rows, spec().decoder.hidden, ModuleClass::embedding);
  }

  MatrixId linear(std::string_view name, std::string role, int64_t rows, int64_t cols) {
    const MatrixId id = matrix(name, rows, cols);
    spec().matrices[id].role = std::move(role);
    spec().matrices[id].needs_bias = true;
    return id;
  }

  // The oldest checkpoints keep TensorFlow's names.
  LayerNormSpec layer_norm(std::string_view module) {
    const std::string at = fmt::format("{}.LayerNorm.", module);
    const int size = spec().decoder.hidden;
    return {vector({at + "weight", at + "gamma"}, size), vector({at + "bias", at + "beta"}, size), epsilon_};
  }

 private:
  float epsilon_;
};

void add_layer(EncoderBuilder& builder, int64_t inner) {
  const int64_t hidden = builder.spec().decoder.hidden;
  builder.add_layer();
  AttentionSpec attention{.math = builder.attention_math({})};
  attention.math.mask.kind = MaskKind::bidirectional;
  const int width = attention.math.output_width();
  attention.q = builder.linear("attention.self.query", "attention.query", width, hidden);
  attention.k = builder.linear("attention.self.key", "attention.key", width, hidden);
  attention.v = builder.linear("attention.self.value", "attention.value", width, hidden);
  attention.output = builder.linear("attention.output.dense", "attention.output", hidden, width);
  builder.add_block("", attention).post_norm = builder.layer_norm("attention.output");

  const MlpSpec mlp{.up = builder.linear("intermediate.dense", "mlp.intermediate", inner, hidden),
                    .down = builder.linear("output.dense", "mlp.output", hidden, inner),
                    .activation = Activation::gelu};
  builder.add_block("", mlp).post_norm = builder.layer_norm("output");
}

ModelSpec describe_encoder(const Config& stored, bool roberta) {
  const Config config = with_defaults(
      stored, R"({"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": 1})");
  for (const auto& [key, value] : {std::pair("hidden_act", "gelu"), std::pair("position_embedding_type", "absolute")}) {
    if (config[key].text_or(value) != value) config[key].refuse(fmt::format("nibble implements only {}", value));
  }
  if (config["is_decoder"].flag_or(false)) config["is_decoder"].refuse("nibble serves this family only as an encoder");

  EncoderBuilder builder(config);
  ModelSpec& spec = builder.spec();
  StackSpec& stack = spec.decoder;
  stack.embedding = builder.table("word", spec.vocab);
  stack.learned_positions = {.positions = builder.table("position", spec.max_context),
                             .segments = builder.table("token_type", config["type_vocab_size"].size()),
                             .norm = builder.layer_norm("embeddings")};
  if (roberta) {
    // Its positions count on from the padding token's.
    const int64_t padding = config["pad_token_id"].integer();
    if (padding < 0 || padding + 1 >= spec.max_context) config["pad_token_id"].refuse("it leaves no positions");
    stack.learned_positions->first_position = static_cast<int>(padding + 1);
    spec.max_context = spec.default_context = spec.max_context - padding - 1;
  }
  if (is_classifier(config)) {
    const MatrixId dense =
        builder.linear(roberta ? "classifier.dense" : "pooler.dense", "pooler", stack.hidden, stack.hidden);
    spec.matrices[dense].beside_stack = roberta;
    stack.pooler = {.kind = Pooling::first, .dense = dense};
    stack.head = builder.linear(roberta ? "classifier.out_proj" : "classifier", "classifier", 1, stack.hidden);
    spec.matrices[stack.head].beside_stack = true;
  }
  builder.set_aside("pooler.", "BERT's own pooler, which embeddings do not use");
  for (const char* name : {"embeddings.position_ids", "embeddings.token_type_ids"}) {
    builder.set_aside(name, "lists of indices, which follow from the config");
  }
  for (int n = 0; n < builder.layers(); ++n) add_layer(builder, config["intermediate_size"].size());
  return builder.finish();
}

}  // namespace

ModelSpec describe_bert(const Config& config) { return describe_encoder(config, false); }

ModelSpec describe_roberta(const Config& config) { return describe_encoder(config, true); }

}  // namespace nibble
