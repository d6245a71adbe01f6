#include "models/drafters/drafters.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "models/drafters/parts.h"

namespace nibble {
namespace {

// Sizes of one family pad the same tokenizer's vocabulary differently.
constexpr int kMaxVocabPadding = 512;

ModelSpec describe_draft_model(const DrafterSource& source) {
  ModelSpec spec = describe_model(source.config);
  if (spec.decoder.is_encoder() || !spec.decoder.bodies<RecurrentSpec>().empty()) {
    fail("a {} model cannot be a draft model, which must be a decoder without recurrent layers", spec.family);
  }
  if (std::abs(spec.vocab - source.target.vocab) > kMaxVocabPadding) {
    require_equal("vocabulary", spec.vocab, source.target.vocab);
  }
  spec.decoder.head = add_matrix(spec, "lm_head", spec.vocab, spec.decoder.hidden, true);
  spec.drafter.emplace();
  return spec;
}

}  // namespace

std::string_view name_of(DraftMethod method) {
  constexpr std::array kNames = {"none", "ngram", "suffix", "draft_model", "assistant", "eagle3", "mtp", "dflash"};
  return kNames[static_cast<size_t>(method)];
}

DraftMethod detect_draft_method(const Config& config) {
  const Config architecture = config["architectures"].items().empty() ? Config() : config["architectures"].items()[0];
  const Config kind = config["speculators_model_type"].or_else(architecture);
  const std::string name = kind.lowercase_or("");
  const auto mentions = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  if (config["model_type"].text_or("").ends_with("_assistant")) return DraftMethod::assistant;
  if (mentions("eagle3")) return DraftMethod::eagle3;
  if (mentions("dflash") && !mentions("dflash2")) return DraftMethod::dflash;
  if (config["speculators_model_type"] ||
      std::ranges::any_of(std::array{"dflash", "dspark", "eagle", "medusa"}, mentions)) {
    kind.refuse("nibble runs only EAGLE-3, DFlash, MTP layers, Gemma 4's assistant and plain draft models");
  }
  // EAGLE-3's authors call theirs a plain Llama.
  return config["draft_vocab_size"] ? DraftMethod::eagle3 : DraftMethod::draft_model;
}

ModelSpec describe_drafter(DraftMethod method, const DrafterSource& source) {
  ModelSpec spec = method == DraftMethod::assistant ? describe_gemma4_assistant(source)
                   : method == DraftMethod::dflash  ? describe_dflash(source)
                   : method == DraftMethod::eagle3  ? describe_eagle3(source)
                   : method == DraftMethod::mtp     ? describe_mtp(source)
                                                    : describe_draft_model(source);
  spec.drafter->method = method;
  if (spec.family.empty()) spec.family = name_of(method);
  for (const Config& proposal : source.config["speculators_config"]["proposal_methods"].items()) {
    spec.drafter->usual_drafts = proposal["speculative_tokens"].size_or(0);
  }
  return spec;
}

Config layer_config(const DrafterSource& source) {
  const Config config = source.config["transformer_layer_config"].or_else(source.config);
  return with_defaults(config, fmt::format(R"({{"max_position_embeddings": {}}})", source.target.max_context));
}

void require_equal(std::string_view what, int64_t drafters, int64_t targets) {
  if (drafters == targets) return;
  fail(
      "it was made for a model whose {} is {}, and this model's is {}. Use the drafter that was trained for this model",
      what, drafters, targets);
}

void add_ends(ModelSpec& spec, const DrafterSource& source) {
  StackSpec& stack = spec.decoder;
  require_equal("vocabulary", spec.vocab, source.target.vocab);
  spec.prefix = source.stores("model.norm.") ? "model." : "";
  spec.head_may_be_tied = false;
  stack.embedding_scale = source.target.decoder.embedding_scale;
  if (!source.stores("embed_tokens.")) spec.matrices[stack.embedding].copies = 0;
  const int rows = source.config["draft_vocab_size"].size_or(spec.vocab);
  if (rows != spec.vocab || source.stores("lm_head.")) {
    stack.head = add_matrix(spec, "lm_head", rows, stack.hidden, true);
  }
  if (spec.matrices[stack.embedding].copies == 0 || stack.head == kAbsent) {
    require_equal("hidden size", stack.hidden, source.target.decoder.hidden);
  }
  if (rows != spec.vocab) {
    spec.drafter->token_offsets = static_cast<VectorId>(spec.vectors.size());
    spec.vectors.push_back({.names = {"d2t"}, .size = rows, .integers = true});
  }
  for (const char* name : {"t2d", "d2t", "verifier_"}) spec.unneeded.push_back({name, "what only training uses"});
}

void add_taps(ModelSpec& spec, const DrafterSource& source, const Config& listed, int shift) {
  const StackSpec& target = source.target.decoder;
  require_equal("hidden size", source.config["target_hidden_size"].size_or(spec.decoder.hidden), target.hidden);
  DrafterSpec& drafter = *spec.drafter;
  for (const Config& layer : listed.items()) {
    if (layer.integer() < -shift || layer.integer() > std::ssize(target.layers) - shift) {
      listed.refuse(
          fmt::format("this model has only {} layers. Use the drafter that was trained for it", target.layers.size()));
    }
    drafter.taps.push_back(static_cast<int>(layer.integer()) + shift);
  }
  if (drafter.taps.empty()) listed.refuse("it must list the target's layers that the drafter reads");
  drafter.tap_projection = add_matrix(spec, "fc", spec.decoder.hidden, std::ssize(drafter.taps) * target.hidden);
}

}  // namespace nibble
