#include "models/head.h"

#include <algorithm>

#include "base/error.h"
#include "models/sentence_transformers.h"
#include "models/spec_builder.h"

namespace nibble {
namespace {

bool has_architecture(const Config& model, std::string_view ending) {
  return std::ranges::any_of(model["architectures"].items(),
                             [&](const Config& name) { return name.is_text() && name.text().ends_with(ending); });
}

void add_head_matrix(ModelSpec& spec, const std::string& name, int64_t rows) {
  spec.decoder.head = add_matrix(spec, name, rows, spec.decoder.hidden, true);
}

// Embedders such as Qwen3's call themselves causal language models, and only modules.json tells them apart.
bool pools(const ModelSpec& spec, const std::filesystem::path& folder, const Config& model,
           const TaskOptions& options) {
  if (options.pools == false && spec.decoder.is_encoder()) {
    fail("a {} model is an encoder, and generates no text. `nibble serve` serves its embeddings or scores",
         spec.family);
  }
  return options.pools.value_or(options.wanted || spec.decoder.is_encoder() || is_classifier(model) ||
                                model["classifier_from_token"] || std::filesystem::exists(folder / "modules.json"));
}

// A decoder's verdict is the logit of one word against that of another.
void score_by_tokens(ModelSpec& spec, const Config& model, const SentenceTransformer& files,
                     const TaskOptions& options) {
  std::vector<int>& labels = spec.decoder.pooler->labels;
  const Config listed = model["classifier_from_token"];
  if (files.label_tokens.empty() || listed) {
    std::vector<std::string> words = {"no", "yes"};
    if (listed) words.clear();
    for (const Config& word : listed.items()) words.push_back(word.text());
    if (words.empty() || words.size() > 2) {
      listed.refuse("it must list a false word and a true one, or a true one alone");
    }
    spec.task.answers_yes_or_no = words == std::vector<std::string>{"no", "yes"};
    labels = options.find_tokens ? options.find_tokens(words) : std::vector<int>(words.size());
  } else {
    labels = files.label_tokens;
    spec.task.has_pair_template = true;
  }
  if (const int last = std::ranges::max(labels); last >= spec.vocab) {
    fail("the score is the logit of token {}, which is outside the vocabulary of {}", last, spec.vocab);
  }
  if (spec.decoder.logit_cap != 0) fail("nibble does not score by the tokens of a model whose logits are capped");
  add_head_matrix(spec, "lm_head", spec.vocab);
}

void score_by_classifier(ModelSpec& spec, const Config& model) {
  const Config labels = model.any_of({"id2label", "num_labels"});
  // transformers writes neither for its default, which is two.
  const int64_t count = labels.is_object() ? std::ssize(labels.members()) : labels.integer_or(2);
  if (count != 1) {
    fail("config.json describes a classifier of {} labels. nibble serves only rerankers, which have one", count);
  }
  spec.decoder.pooler->labels = {0};
  spec.task.answers_yes_or_no = spec.family == "qwen3";  // Qwen3-Reranker is also published with the two rows made one
  spec.head_may_be_tied = false;
  if (spec.decoder.head == kAbsent) add_head_matrix(spec, "score", 1);
}

void add_scorer(ModelSpec& spec, const Config& model, const SentenceTransformer& files, const TaskOptions& options) {
  if (spec.task.decoder) spec.decoder.pooler.emplace();
  if (!spec.decoder.pooler) fail("this {} checkpoint has no classifier, so it gives only embeddings", spec.family);
  if (spec.task.decoder && (model["classifier_from_token"] || !is_classifier(model))) {
    score_by_tokens(spec, model, files, options);
  } else {
    score_by_classifier(spec, model);
  }
  spec.task.width = static_cast<int>(spec.decoder.pooler->labels.size());
  spec.task.activation = files.sigmoid.value_or(true);
}

// Without its own files, a model is pooled as sentence-transformers would, and normalized as vLLM would.
void add_embedder(ModelSpec& spec, const SentenceTransformer& files) {
  if (spec.decoder.head != kAbsent) fail("this {} checkpoint is a classifier, so it gives only scores", spec.family);
  spec.decoder.pooler = {.kind = files.pooling.value_or(spec.task.decoder ? Pooling::last : Pooling::mean)};
  spec.head_may_be_tied = false;
  spec.task.width = spec.decoder.hidden;
  spec.task.dimensions = std::min(files.dimensions, spec.task.width);
  spec.task.activation = files.normalizes || !files.pooling;
}

void apply_pooler_config(ModelSpec& spec, const Config& config) {
  for (const auto& [key, value] : config.members()) {
    if (!value) continue;
    if (key == "pooling_type" || key == "seq_pooling_type") {
      spec.decoder.pooler->kind = read_pooling(value);
    } else if (key == "use_activation" || key == "normalize" || key == "activation") {
      spec.task.activation = value.flag();
    } else if (key == "dimensions") {
      if (value.size() > spec.task.width) value.refuse(fmt::format("the model has only {}", spec.task.width));
      spec.task.dimensions = value.size();
    } else {
      value.refuse("nibble takes only pooling_type, use_activation and dimensions there");
    }
  }
}

// A window or a recurrent state could have a prompt cut into chunks.
void require_full_attention(const ModelSpec& spec) {
  const auto has_window = [](const AttentionSpec* attention) { return attention->math.mask.span != 0; };
  if (std::ranges::any_of(spec.decoder.bodies<AttentionSpec>(), has_window) ||
      !spec.decoder.bodies<RecurrentSpec>().empty()) {
    fail("a model with sliding windows or recurrent layers is pooled only by its last token");
  }
}

}  // namespace

bool is_classifier(const Config& model) { return has_architecture(model, "ForSequenceClassification"); }

void add_head(ModelSpec& spec, const std::filesystem::path& folder, const Config& model, const TaskOptions& options,
              FindingList& notes) {
  if (!pools(spec, folder, model, options)) {
    if (!options.pooler.members().empty()) fail("--pooler-config is for a pooling model. Add --runner pooling");
    return add_head_matrix(spec, "lm_head", spec.vocab);
  }
  if (!model["is_causal"].flag_or(true) && !spec.decoder.is_encoder()) {
    model["is_causal"].refuse("nibble runs a decoder only with causal attention");
  }
  const SentenceTransformer files = read_sentence_transformer(folder, model);
  const bool scores = is_classifier(model) || model["classifier_from_token"] || !files.label_tokens.empty();
  spec.task = {.kind = options.wanted.value_or(scores ? ModelTask::score : ModelTask::embed),
               .prompt = files.prompt,
               .decoder = !spec.decoder.is_encoder(),
               .adds_generation_prompt = files.adds_generation_prompt};
  if (spec.task.kind == ModelTask::score) {
    add_scorer(spec, model, files, options);
  } else {
    add_embedder(spec, files);
    if (!files.pooling && options.pooler.members().empty()) {
      notes.add(
          fmt::format("no modules.json says how this model is pooled, so it is by {}. If it was trained otherwise, say "
                      "so with --pooler-config",
                      spec.task.decoder ? "its last token" : "the mean"));
    }
  }
  apply_pooler_config(spec, options.pooler);
  if (spec.decoder.needs_whole_prompts()) require_full_attention(spec);
  if (files.max_tokens != 0) spec.default_context = std::min(spec.default_context, files.max_tokens);
}

}  // namespace nibble
