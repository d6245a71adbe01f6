#include "cli/flags/groups/speculation_flags.h"

#include <array>

namespace nibble {
namespace {

constexpr int kMaxMatch = 256;
constexpr auto kReadKeys = std::to_array<std::string_view>(
    {"method", "model", "revision", "subfolder", "num_speculative_tokens", "num_speculative_tokens_per_batch_size",
     "enable_adaptive_verification", "rejection_sample_method", "synthetic_acceptance_length", "quantization",
     "draft_lm_head_quantization", "prompt_lookup_min", "prompt_lookup_max", "suffix_decoding_max_tree_depth",
     "suffix_decoding_corpus_tokens", "suffix_decoding_max_spec_factor", "suffix_decoding_max_cached_requests"});
// None of these can change a reply.
constexpr auto kIdleKeys = std::to_array<std::string_view>(
    {"draft_sample_method", "draft_tensor_parallel_size", "max_model_len", "kv_cache_dtype", "attention_backend",
     "moe_backend", "enforce_eager", "code_revision", "disable_padded_drafter_batch", "disable_by_batch_size",
     "use_local_argmax_reduction", "draft_load_config", "suffix_decoding_min_token_prob"});

int size_from_zero(const Config& value, int limit) {
  if (value.integer() < 0 || value.integer() > limit) value.refuse(fmt::format("it must be from 0 to {}", limit));
  return static_cast<int>(value.integer());
}

int size_or(const Config& value, int usual, int limit) {
  if (value.size_or(usual) > limit) value.refuse(fmt::format("nibble's limit is {}", limit));
  return value.size_or(usual);
}

// The plan finds from a drafter's config what kind it is.
DraftMethod method_named(const std::string& name, bool has_model) {
  if (name == "ngram" || name == "ngram_gpu" || name == "[ngram]") return DraftMethod::ngram;
  if (name == "suffix") return DraftMethod::suffix;
  if (name == "mtp" || name.ends_with("_mtp")) return DraftMethod::mtp;
  if (!name.empty() && name != "draft_model" && name != "eagle3" && name != "dflash") {
    fail("--speculative-config: nibble has no method '{}'. It has ngram, suffix, mtp, eagle3, dflash and draft_model",
         printable(name));
  }
  if (!has_model) fail("--speculative-config needs the drafter's `model`, or the `method` ngram, suffix or mtp");
  return name == "eagle3" ? DraftMethod::eagle3 : name == "dflash" ? DraftMethod::dflash : DraftMethod::draft_model;
}

// Any other name is that of the format which the drafter is already in.
std::optional<CodeKind> codes_of(const Config& quantization) {
  const std::string name = quantization.lowercase_or("");
  return parse_codes(name == "nvfp4" || name == "mxfp4"      ? "int4"
                     : name.find("fp8") != std::string::npos ? "fp8"
                                                             : name);
}

void read_lookup(const Config& config, Speculation& speculation) {
  if (speculation.method == DraftMethod::ngram) {
    const Config shortest = config["prompt_lookup_min"];
    speculation.longest_match = size_or(config["prompt_lookup_max"].or_else(shortest), 5, kMaxMatch);
    speculation.shortest_match = shortest.size_or(speculation.longest_match);
    if (speculation.shortest_match > speculation.longest_match) {
      shortest.refuse("it must not be above prompt_lookup_max");
    }
  } else if (speculation.method == DraftMethod::suffix) {
    speculation.longest_match = size_or(config["suffix_decoding_max_tree_depth"], 24, kMaxMatch);
    speculation.shortest_match = std::min(2, speculation.longest_match);
    speculation.drafts_per_match =
        std::min<double>(config["suffix_decoding_max_spec_factor"].positive_or(1), kMaxDrafts);
    const Config corpus = config["suffix_decoding_corpus_tokens"];
    speculation.corpus_tokens = corpus ? size_from_zero(corpus, Config::kMaxSize) : 1 << 20;
    if (config["suffix_decoding_max_cached_requests"].integer_or(1) == 0) speculation.corpus_tokens = 0;
    if (speculation.drafts == 0) speculation.drafts = std::min(speculation.longest_match, kMaxDrafts);
  }
}

void read_verification(const Config& config, Speculation& speculation) {
  speculation.adaptive = config["enable_adaptive_verification"].flag_or(true);
  const Config method = config["rejection_sample_method"];
  const std::string name = method.text_or("standard");
  if (name == "synthetic") {
    const Config length = config["synthetic_acceptance_length"];
    speculation.synthetic_length = length.number();
    if (length.number() < 1 || length.number() > 1 + (speculation.drafts != 0 ? speculation.drafts : kMaxDrafts)) {
      length.refuse("it must be from 1 to one more than the drafts");
    }
  } else if (name != "standard" && name != "block" && name != "strict" && name != "probabilistic") {
    method.refuse("nibble verifies drafts only exactly, or synthetically for timing");
  }
  for (const Config& entry : config["num_speculative_tokens_per_batch_size"].items()) {
    const std::vector<Config> numbers = entry.items();
    if (numbers.size() != 3 || numbers[0].size() > numbers[1].size()) {
      entry.refuse("it must be the smallest batch, the largest, and their drafts");
    }
    speculation.by_batch.push_back({numbers[0].size(), numbers[1].size(), size_from_zero(numbers[2], kMaxDrafts)});
  }
  if (speculation.drafts == 0 && !speculation.by_batch.empty()) {
    speculation.drafts = std::ranges::max(speculation.by_batch, {}, &Speculation::BatchDrafts::drafts).drafts;
  }
}

}  // namespace

void SpeculationFlags::add_to(Flags& flags) {
  flags.group("Speculative decoding");
  flags.json("--speculative-config", "As in vLLM; also -sc. The next three stand for its usual keys", config_);
  flags.text("--spec-method", "ngram|suffix|mtp|NAME", "How to draft; a drafter's method is found from its config",
             method_);
  flags.text("--spec-model", "MODEL", "An EAGLE-3, DFlash, assistant or small model that drafts", model_);
  flags.number("--spec-tokens", "The most drafts for a sequence in a step (the drafter's own, or 4)", drafts_, 1,
               kMaxDrafts);
  flags.text("--speculative-model", "", "", model_);
  flags.number("--num-speculative-tokens", "", drafts_, 1, kMaxDrafts);
}

void SpeculationFlags::apply(Options& options) const try {
  if (config_ && !config_.is_object()) config_.refuse("it must be a JSON object");
  if (config_.members().empty() && method_.empty() && model_.empty() && drafts_ == 0) return;
  for (const auto& [key, value] : config_.members()) {
    if (!value || value.json() == "false" || std::ranges::count(kReadKeys, key) != 0) continue;
    if (std::ranges::count(kIdleKeys, key) == 0) value.refuse("nibble does not implement that key");
    options.notes.push_back(fmt::format("--speculative-config: {} has no effect", key));
  }
  std::string model = model_.empty() ? config_["model"].text_or("") : model_;
  std::string method = method_.empty() ? config_["method"].text_or("") : method_;
  if (model == "ngram" || model == "[ngram]") method = model;
  if (method.empty() && model == options.model.location.model) method = "mtp";
  Speculation speculation{.method = method_named(method, !model.empty()),
                          .drafts = drafts_ != 0 ? drafts_ : size_or(config_["num_speculative_tokens"], 0, kMaxDrafts),
                          .layer_codes = codes_of(config_["quantization"])};
  if (config_["quantization"] && !speculation.layer_codes) {
    options.notes.emplace_back(
        "--speculative-config: that quantization has no effect. A 16-bit drafter can take int4, int8 or fp8");
  }
  const Config head = config_["draft_lm_head_quantization"];
  speculation.head_codes = head ? codes_of(head) : speculation.layer_codes;
  if (head && !speculation.head_codes && head.text() != "none") head.refuse("it must be int4, int8, fp8 or none");
  read_lookup(config_, speculation);
  read_verification(config_, speculation);
  if (options.command == Command::compare || writes_checkpoint(options.command)) {
    options.notes.emplace_back("--speculative-config has no effect: this command generates nothing");
    return;
  }
  ModelOptions& own = options.model;
  const std::string subfolder = config_["subfolder"].text_or("");
  if (!speculation.looks_up() && (!model.empty() || !subfolder.empty())) {
    own.drafter = {own.location, subfolder};
    if (!model.empty()) own.drafter->location.model = model;
    own.drafter->location.revision = config_["revision"].text_or(model.empty() ? own.location.revision : "main");
  }
  own.plan.speculation = std::move(speculation);
} catch (const Error& error) {
  throw UsageError(error.what());
}

}  // namespace nibble
