#include "cli/commands/compare/scoring.h"

#include <fcntl.h>

#include <algorithm>
#include <cmath>

#include "base/log/progress_bar.h"
#include "cli/devices.h"
#include "cli/startup.h"
#include "engine/cache/paged_cache.h"

namespace nibble {
namespace {

// Enough for the kernels that serve prompts, whose precision may be lower: W8A8 starts above 64 rows.
constexpr int kStepTokens = 256;

// Gives a model's whole distribution at each position of a window, a few positions at a time.
class LogitReader {
 public:
  LogitReader(const LoadPlan& plan, const ModelOptions& options, int window)
      : memory_{.context = window,
                .allow_long_context = true,
                .sequences = 1,
                .step_tokens = kStepTokens,
                .scored_tokens = kStepTokens},
        model_(plan, settle_offload(plan, options.placement, memory_), memory_),
        cache_(model_.leader().memory().layout, model_.leader().memory().pages, false),
        pages_(cache_.new_tables("")) {}

  // [tokens, vocab]. Position 0 starts a new window.
  std::span<const float> logits(std::span<const int32_t> tokens, int first_position) {
    const auto rows = static_cast<int>(tokens.size());
    if (first_position == 0) cache_.release(pages_);
    Step step;
    cache_.trim(pages_, first_position);
    cache_.extend(pages_, first_position + rows, step.copies);
    step.add_sequence(tokens, first_position);
    cache_.add_to(pages_, step);
    for (int row = 0; row < rows; ++row) step.output_rows.push_back(row);
    model_.start(step);
    model_.forward(step);
    model_.sample({.rows = std::vector<SamplingRow>(rows, {.wants_logits = true})});
    const StepOutput output = model_.output();
    if (const auto bad = std::ranges::find(output.tokens, kNonFiniteLogits, &SampledToken::token);
        bad != output.tokens.end()) {
      fail("the logits at position {} are not finite. `nibble check --deep` finds the weights at fault",
           first_position + (bad - output.tokens.begin()));
    }
    return output.logits;
  }

  // Of the last call.
  std::vector<float> layer_outputs() { return model_.leader().read_layer_outputs(); }

 private:
  MemoryOptions memory_;
  LoadedModel model_;
  PagedCache cache_;
  PageTables pages_;
};

double log_sum_exp(std::span<const float> logits) {
  const float most = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - most);
  return most + std::log(total);
}

// `original` may be empty.
void add_token(Scores& scores, std::span<const float> ours, std::span<const float> original, int32_t next) {
  const double our_total = log_sum_exp(ours);
  scores.surprises.push_back(our_total - ours[next]);
  if (original.empty()) return;
  const double their_total = log_sum_exp(original);
  double divergence = 0;
  for (size_t token = 0; token < ours.size(); ++token) {
    const double theirs = original[token] - their_total;
    divergence += std::exp(static_cast<float>(theirs)) * (theirs - (ours[token] - our_total));
  }
  scores.divergences.push_back(std::max(divergence, 0.0));
  scores.agreements.push_back(
      std::ranges::max_element(ours) - ours.begin() == std::ranges::max_element(original) - original.begin() ? 1 : 0);
}

// The median, as a text's first token can have activations that dwarf all the others'.
std::vector<double> layer_errors(std::span<const float> ours, std::span<const float> original, const StackSpec& stack) {
  const size_t width = stack.hidden;
  std::vector<double> medians;
  for (size_t layer = 0; layer < stack.layers.size(); ++layer) {
    std::vector<double> errors;
    for (size_t first = layer * width; first < ours.size(); first += stack.layers.size() * width) {
      double difference = 0;
      double size = 1e-30;
      for (size_t at = first; at < first + width; ++at) {
        difference += std::pow(ours[at] - original[at], 2);
        size += std::pow(original[at], 2);
      }
      errors.push_back(std::sqrt(difference / size));
    }
    std::ranges::sort(errors);
    medians.push_back(errors[errors.size() / 2]);
  }
  return medians;
}

[[noreturn]] void fail_to_keep_logits() {
  fail("cannot keep the original's logits in {}: {}. Use a shorter text, or set TMPDIR",
       std::filesystem::temp_directory_path().string(), std::generic_category().message(errno));
}

}  // namespace

Scores Scoring::score_original(const LoadPlan& plan, const ModelOptions& options) {
  std::string name = std::filesystem::temp_directory_path() / "nibble-logits-XXXXXX";
  logits_.reset(fdopen(mkstemp(name.data()), "w+b"));
  if (!logits_) fail_to_keep_logits();
  std::filesystem::remove(name);
  return score(plan, options, true);
}

Scores Scoring::score(const LoadPlan& plan, const ModelOptions& options, bool original) {
  const size_t vocab = plan.spec->vocab;
  const bool compares = logits_ && !original;
  if (compares && std::fseek(logits_.get(), 0, SEEK_SET) != 0) fail_to_keep_logits();
  LogitReader reader(plan, options, static_cast<int>(windows_.front().size()));
  int64_t total = 0;
  for (const std::vector<int32_t>& window : windows_) total += std::ssize(window) - 1;
  ProgressBar progress("scoring with " + printable(options.location.model), total,
                       [](int64_t tokens) { return fmt::format("{} tokens", tokens); });
  Scores scores;
  std::vector<float> theirs;
  for (const std::vector<int32_t>& window : windows_) {
    for (int first = 0; first + 1 < std::ssize(window); first += kStepTokens) {
      const auto tokens = std::span(window).subspan(first, std::min<size_t>(kStepTokens, window.size() - 1 - first));
      const std::span<const float> ours = reader.logits(tokens, first);
      theirs.resize(compares ? ours.size() : 0);
      if (original && std::fwrite(ours.data(), sizeof(float), ours.size(), logits_.get()) != ours.size()) {
        fail_to_keep_logits();
      }
      if (compares && std::fread(theirs.data(), sizeof(float), theirs.size(), logits_.get()) != theirs.size()) {
        fail_to_keep_logits();
      }
      if (scores.surprises.empty() && original) layer_outputs_ = reader.layer_outputs();
      if (scores.surprises.empty() && compares) {
        scores.layer_errors = layer_errors(reader.layer_outputs(), layer_outputs_, plan.spec->decoder);
      }
      for (size_t row = 0; row < tokens.size(); ++row) {
        add_token(scores, ours.subspan(row * vocab, vocab),
                  compares ? std::span(theirs).subspan(row * vocab, vocab) : std::span<float>(),
                  window[first + row + 1]);
      }
      progress.advance(std::ssize(tokens));
    }
  }
  return scores;
}

}  // namespace nibble
